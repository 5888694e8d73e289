/* A stand-in for libnvidia-ml.so.1, so that the real bindings run without a driver.
   NVML_STUB names a function that is unsupported, "lost" makes every field fail, and "driver" the start.
   "hot" is a GPU under thermal throttling. */
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15 };

static int asked(const char *word) {
    const char *setting = getenv("NVML_STUB");
    return setting && strstr(setting, word);
}

static int status(const char *field) { return asked("lost") ? GPU_IS_LOST : asked(field) ? NOT_SUPPORTED : OK; }

int nvmlInitWithFlags(unsigned flags) { return asked("driver") ? DRIVER_NOT_LOADED : OK; }
int nvmlShutdown(void) { return OK; }

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    *device = (void *)1;
    return strcmp(uuid, "GPU-5e1f-simulated") && strcmp(uuid, "MIG-slice") ? NOT_FOUND : OK;
}

int nvmlDeviceGetUtilizationRates(void *device, unsigned *rates) {
    rates[0] = 87, rates[1] = 40;
    return status("utilization");
}

int nvmlDeviceGetMemoryInfo(void *device, unsigned long long *memory) {
    memory[0] = 80ULL << 30, memory[1] = 50ULL << 30, memory[2] = 30ULL << 30;
    return status("memory");
}

int nvmlDeviceGetPowerUsage(void *device, unsigned *milliwatts) {
    *milliwatts = 312500;
    return status("power");
}

int nvmlDeviceGetTotalEnergyConsumption(void *device, unsigned long long *millijoules) {
    static unsigned long long total = 9000000;
    *millijoules = total += 2500;
    return status("energy");
}

int nvmlDeviceGetTemperature(void *device, unsigned sensor, unsigned *celsius) {
    *celsius = 71;
    return status("temperature");
}

int nvmlDeviceGetClockInfo(void *device, unsigned clock, unsigned *megahertz) {
    *megahertz = asked("hot") ? 800 : 1800;
    return status("clock");
}

int nvmlDeviceGetMaxClockInfo(void *device, unsigned clock, unsigned *megahertz) {
    *megahertz = 2000;
    return status("clock");
}

/* Only the older name, as on drivers before 535. The bits are "idle" and "software power cap". */
int nvmlDeviceGetCurrentClocksThrottleReasons(void *device, unsigned long long *reasons) {
    *reasons = asked("hot") ? 0x20 : 0x1 | 0x4;
    return status("throttle");
}
