// A second torch device (PrivateUse1) whose memory is host memory behind a
// capacity-limited caching allocator, and whose kernels are the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <tuple>

namespace {
using at::Tensor;
constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
const c10::Device kDevice(kType, 0);

// A thread's current device can be one that holds nothing. A driver call made from there is a stray: on CUDA it
// would create a context.
struct Driver {
  std::atomic<int64_t> calls = 0, strays = 0;
  std::atomic<c10::DeviceIndex> start = 0;  // the device of a thread that has chosen none
  static inline thread_local std::optional<c10::DeviceIndex> chosen;
  static Driver& get() { static auto* self = new Driver; return *self; }
  c10::DeviceIndex current() const { return chosen.value_or(start); }
  void choose(c10::DeviceIndex index) { chosen = index == start ? std::nullopt : std::optional(index); }
  void call() { calls++; strays += current() != kDevice.index(); }
};

// ---- Allocator: best fit, split and coalesce; only wholly free segments can be released.

struct Allocator final : c10::DeviceAllocator {
  static constexpr size_t kAlign = 512;
  static constexpr size_t kSmall = 4096;  // small blocks never split (and so pin) a large segment
  struct Block { size_t size; int64_t segment; bool used, small; };
  // Of equal blocks the oldest segment's is taken. By address alone, fragmentation would vary between runs.
  using Idle = std::tuple<size_t, int64_t, char*>;

  std::mutex mutex;
  std::map<char*, Block> blocks;
  std::map<char*, size_t> segments;
  std::set<Idle> idle[2];
  int64_t segments_made = 0;
  c10::CachingDeviceAllocator::DeviceStats stats;
  size_t capacity = size_t(1) << 32, max_alloc = SIZE_MAX;
  int64_t countdown = 0;  // fault injection: the request that takes it to zero fails

  static Allocator& get() { static auto* self = new Allocator; return *self; }
  size_t allocated() const { return stats.allocated_bytes[0].current; }
  size_t reserved() const { return stats.reserved_bytes[0].current; }

  [[noreturn]] void out_of_memory(size_t size) {
    stats.num_ooms++;
    C10_THROW_ERROR(OutOfMemoryError, c10::str(
        c10::get_privateuse1_backend(false), " out of memory. Tried to allocate ",
        c10::CachingAllocator::format_size(size), ". GPU 0 has a total capacity of ",
        c10::CachingAllocator::format_size(capacity), ". Of the allocated memory ",
        c10::CachingAllocator::format_size(allocated()), " is allocated by PyTorch, and ",
        c10::CachingAllocator::format_size(reserved() - allocated()),
        " is reserved by PyTorch but unallocated."));
  }

  void release_idle_segments() {
    for (auto it = segments.begin(); it != segments.end();) {
      auto [ptr, size] = *it;
      const Block block = blocks.at(ptr);
      if (block.used || block.size != size) { ++it; continue; }
      idle[block.small].erase({size, block.segment, ptr});
      blocks.erase(ptr);
      std::free(ptr);
      stats.reserved_bytes[0].decrease(size);
      stats.num_device_free++;
      it = segments.erase(it);
    }
  }

  char* new_segment(size_t size, bool small) {
    if (size > max_alloc) out_of_memory(size);
    if (reserved() + size > capacity) { stats.num_alloc_retries++; release_idle_segments(); }
    if (reserved() + size > capacity) out_of_memory(size);
    // Pages are never touched here, so a huge unused allocation costs the host nothing.
    auto* ptr = static_cast<char*>(std::aligned_alloc(kAlign, size));
    TORCH_CHECK(ptr, "simdev: the host refused ", size, " bytes");
    segments[ptr] = size;
    blocks[ptr] = {size, ++segments_made, false, small};
    stats.reserved_bytes[0].increase(size);
    stats.num_device_alloc++;
    return ptr;
  }

  c10::DataPtr allocate(size_t requested) override {
    if (requested == 0) return {nullptr, nullptr, &release, kDevice};
    std::lock_guard lock(mutex);
    const size_t size = (requested + kAlign - 1) / kAlign * kAlign;
    if (countdown > 0 && --countdown == 0) out_of_memory(size);
    const bool small = size <= kSmall;
    auto& pool = idle[small];
    char* ptr;
    if (auto fit = pool.lower_bound({size, 0, nullptr}); fit != pool.end()) {
      ptr = std::get<char*>(*fit);
      pool.erase(fit);
    } else {
      ptr = new_segment(size, small);
    }
    Block& block = blocks.at(ptr);
    if (block.size > size) {
      blocks[ptr + size] = {block.size - size, block.segment, false, small};
      pool.insert({block.size - size, block.segment, ptr + size});
      block.size = size;
    }
    block.used = true;
    stats.allocation[0].increase(1);
    stats.allocated_bytes[0].increase(size);
    return {ptr, ptr, &release, kDevice};
  }

  static void release(void* ptr) {
    if (!ptr) return;
    auto& self = get();
    std::lock_guard lock(self.mutex);
    auto it = self.blocks.find(static_cast<char*>(ptr));
    auto& pool = self.idle[it->second.small];
    self.stats.allocation[0].decrease(1);
    self.stats.allocated_bytes[0].decrease(it->second.size);
    it->second.used = false;
    auto joins = [&](auto other) { return !other->second.used && other->second.segment == it->second.segment; };
    if (auto next = std::next(it); next != self.blocks.end() && joins(next)) {
      pool.erase({next->second.size, next->second.segment, next->first});
      it->second.size += next->second.size;
      self.blocks.erase(next);
    }
    if (it != self.blocks.begin() && joins(std::prev(it))) {
      auto prev = std::prev(it);
      pool.erase({prev->second.size, prev->second.segment, prev->first});
      prev->second.size += it->second.size;
      self.blocks.erase(it);
      it = prev;
    }
    pool.insert({it->second.size, it->second.segment, it->first});
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void emptyCache(c10::MempoolId_t) override {
    Driver::get().call();
    std::lock_guard lock(mutex);
    release_idle_segments();
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    for (auto* s : {&stats.allocation, &stats.allocated_bytes, &stats.reserved_bytes}) (*s)[0].reset_accumulated();
    stats.num_ooms = stats.num_alloc_retries = stats.num_device_alloc = stats.num_device_free = 0;
  }
  void resetPeakStats(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    for (auto* s : {&stats.allocation, &stats.allocated_bytes, &stats.reserved_bytes}) (*s)[0].reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    std::lock_guard lock(mutex);
    return {capacity - std::min(capacity, reserved()), capacity};
  }
};

// ---- One device, one synchronous stream, and a random stream of its own.

struct Generator final : at::CPUGeneratorImpl {
  Generator() { device_ = kDevice; key_set_ = c10::DispatchKeySet(kKey); }
};

const at::Generator& default_generator() {
  static auto* generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

// Events keep time, and can be made to lag as they do behind a busy GPU. `waits` counts what would stall a real host.
struct Clock {
  std::atomic<int64_t> waits = 0;
  std::atomic<double> lag_ms = 0, stretch = 1;
  std::atomic<bool> keeps_time = true;
  static Clock& get() { static auto* self = new Clock; return *self; }
  static double now_ms() {
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
};

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kType> {
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Device getDevice() const override { return {kType, Driver::get().current()}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) Driver::get().choose(device.index());
  }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream getNewStream(c10::Device d, int) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    Driver::get().call();
    if (!*event) *event = new double;
    *static_cast<double*>(*event) = Clock::now_ms();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    Driver::get().call();
    delete static_cast<double*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    Driver::get().call();
    TORCH_CHECK(Clock::get().keeps_time, "Backend doesn't support elapsedTime.");
    return (*static_cast<double*>(end) - *static_cast<double*>(start)) * Clock::get().stretch;
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    Driver::get().call();
    return !event || Clock::now_ms() >= *static_cast<double*>(event) + Clock::get().lag_ms;
  }
  void synchronizeEvent(void*) const override { Clock::get().waits++; }
  void synchronizeStream(const c10::Stream&) const override { Clock::get().waits++; }
  void synchronizeDevice(c10::DeviceIndex) const override { Clock::get().waits++; }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return 1; }
  c10::DeviceIndex getCurrentDevice() const override { return 0; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return default_generator(); }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<Generator>(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t n) const override {
    auto data = Allocator::get().allocate(n);
    if (n && storage.data()) std::memcpy(data.get(), storage.data(), std::min(n, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(n);
  }
};

// Makes the CPU kernels draw from `device` for the lifetime of this object.
struct BorrowRng {
  at::Generator device, cpu = at::detail::getDefaultCPUGenerator();
  Tensor saved = cpu.get_state();
  explicit BorrowRng(at::Generator g) : device(std::move(g)) { cpu.set_state(device.get_state()); }
  ~BorrowRng() { device.set_state(cpu.get_state()); cpu.set_state(saved); }
};

// ---- Kernels.

bool on_device(const Tensor& t) { return t.defined() && t.device().type() == kType; }

// A CPU tensor over the same bytes. Resizing it detaches it, which `fallback` repairs.
Tensor host_view(const Tensor& t) {
  if (!on_device(t)) return t;
  c10::Storage storage(c10::Storage::use_byte_size_t(), t.storage().nbytes(),
                       c10::DataPtr(t.storage().mutable_data(), c10::Device(c10::kCPU)),
                       c10::GetCPUAllocator(), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), t.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  view._set_conj(t.is_conj());
  view._set_neg(t.is_neg());
  return view;
}

Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<c10::Device>, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(size, &Allocator::get(), c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<c10::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &Allocator::get(), c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype));
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (on_device(from) && !on_device(to) && !non_blocking) Clock::get().waits++;
  host_view(to).copy_(host_view(from));
  return to;
}

// Applies `f` to every tensor in a stack value, without touching the caller's lists.
template <class F> c10::IValue map_tensors(const c10::IValue& value, F&& f) {
  if (value.isTensor()) return f(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const auto& item : value.toListRef()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

// Views, resize_ and set_ only edit metadata, so the CPU kernel can take device tensors as they are.
void metadata_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const auto& params = schema.arguments();
  if (!params.empty() && params[0].alias_info() && !params[0].alias_info()->isWrite()) return metadata_op(op, stack);

  if (schema.name() == "aten::_local_scalar_dense" || schema.name() == "aten::equal") Clock::get().waits++;

  std::vector<std::pair<Tensor, Tensor>> written;  // (device tensor, its host view)
  at::Generator generator = default_generator();
  auto* args = &*(stack->end() - params.size());
  for (size_t i = 0; i < params.size(); i++) {
    const bool writes = params[i].alias_info() && params[i].alias_info()->isWrite();
    const bool host_allowed = args[i].isOptionalTensorList() && params[i].name() == "indices";
    if (args[i].isDevice()) {
      args[i] = c10::Device(c10::kCPU);
    } else if (args[i].isGenerator()) {
      generator = args[i].toGenerator();
      TORCH_CHECK(generator.device().type() == kType, "Expected a '", kType,
                  "' device type for generator but found '", generator.device().type(), "'");
      args[i] = c10::IValue();
    } else {
      args[i] = map_tensors(args[i], [&](const Tensor& t) {
        TORCH_CHECK(!t.defined() || on_device(t) || host_allowed || (t.dim() == 0 && !writes),
                    "Expected all tensors to be on the same device, but found at least two devices, ",
                    kDevice, " and ", t.device(), "! (", schema.name(), ", argument ", params[i].name(), ")");
        Tensor view = host_view(t);
        if (writes && on_device(t)) written.emplace_back(t, view);
        return view;
      });
    }
  }

  {
    std::optional<BorrowRng> rng;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) rng.emplace(generator);
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }

  for (auto& [t, view] : written) {
    if (view.storage().data() == t.storage().data() && view.sizes() == t.sizes() && view.strides() == t.strides()) continue;
    Tensor result = view.clone();
    t.resize_(result.sizes());
    host_view(t).copy_(result);
  }
  for (auto it = stack->end() - schema.returns().size(); it != stack->end(); ++it) {
    *it = map_tensors(*it, [&](const Tensor& result) {
      for (auto& [t, view] : written) if (view.is_same(result)) return t;
      return result.defined() ? result.to(kDevice) : result;
    });
  }
}

void nothing(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  stack->resize(stack->size() - op.schema().arguments().size());
}

// Lets `param.data = param.data.to(other device)` work as on CUDA. Without it Module.to()
// silently unties tied weights and replaces the Parameters an optimizer holds.
bool can_swap_data(const Tensor& a, const Tensor& b) {
  auto dense = [](const Tensor& t) { return t.layout() == c10::kStrided && (t.is_cpu() || on_device(t)); };
  return dense(a) && dense(b);
}

template <bool kLowPrecision> void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const auto dtype = kLowPrecision ? at::autocast::get_autocast_dtype(kType) : c10::kFloat;
  for (auto it = stack->end() - op.schema().arguments().size(); it != stack->end(); ++it)
    *it = map_tensors(*it, [&](const Tensor& t) { return at::autocast::cached_cast(dtype, t, kType); });
  op.callBoxed(stack);
}

const bool registered = [] {
  c10::SetAllocator(kType, &Allocator::get());
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();
}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("_copy_from", &copy_from);
  m.impl("_has_compatible_shallow_copy_type", &can_swap_data);
  m.impl("record_stream", torch::CppFunction::makeFromBoxedFunction<&nothing>());
  for (auto* name : {"resize_", "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor", "is_set_to"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&metadata_op>());
  // These have a generic kernel that would win over the fallback, and it throws or rounds differently.
  for (auto* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm", "silu_backward"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {  // a short list, not CUDA's whole policy
  for (auto* name : {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<true>>());
  for (auto* name : {"layer_norm", "group_norm", "cross_entropy_loss", "mse_loss"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<false>>());
}

TORCH_LIBRARY(simdev, m) {
  m.def("set_limits", [](int64_t capacity, int64_t max_alloc) {
    auto& a = Allocator::get();
    std::lock_guard lock(a.mutex);
    a.capacity = capacity;
    a.max_alloc = max_alloc;
  });
  m.def("fail_allocation", [](int64_t nth) {
    auto& a = Allocator::get();
    std::lock_guard lock(a.mutex);
    a.countdown = nth;
  });
  m.def("set_events", [](double lag_ms, double stretch, bool keeps_time) {
    auto& clock = Clock::get();
    clock.lag_ms = lag_ms;
    clock.stretch = stretch;
    clock.keeps_time = keeps_time;
  });
  m.def("waits", []() -> int64_t { return Clock::get().waits; });
  m.def("driver_calls", []() -> int64_t { return Driver::get().calls; });
  m.def("stray_calls", []() -> int64_t { return Driver::get().strays; });
  m.def("start_threads_on", [](int64_t index) { Driver::get().start = index; });
  m.def("get_rng_state", [] { return default_generator().get_state(); });
  m.def("set_rng_state", [](const Tensor& state) { at::Generator(default_generator()).set_state(state); });
}
