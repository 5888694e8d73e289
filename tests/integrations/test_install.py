"""install(), the launcher and the doctor."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback

import pytest
import torch

import observatory as product
from tests.support import processes
from tests.support.cli import ROOT, command, observatory
from tests.support.servers import Collector, free_port
from tests.support.toys import Toy, llama, report, rows, trained

pytestmark = pytest.mark.usefixtures("uninstalled")


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_importing_and_installing_import_no_torch():
    assert python("import observatory, sys; observatory.install(); print('torch' in sys.modules)") == "False"


def test_uninstall_leaves_every_attribute_as_it_was():
    from tests.support.pipelines import generate, image_pipeline

    def snapshot():
        names = ("torch.nn.modules.module", "accelerate", "transformers.trainer", "transformers.modeling", "diffusers")
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(names)]
        owners = modules + [v for module in modules for v in list(vars(module).values()) if isinstance(v, type)]
        return {
            (owner, name): value
            for owner in owners
            for name, value in list(vars(owner).items())
            if callable(value) or isinstance(value, property | classmethod)
        }

    def work():
        pipe = image_pipeline()
        generate(pipe)
        return pipe, trained(Toy(), rows(4), ours=False)

    work()
    before = snapshot()
    product.install()
    product.install()
    kept = work()
    assert any(snapshot()[key] is not value for key, value in before.items() if key[1] == "from_pretrained") and kept
    product.uninstall()
    after = snapshot()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_each_trainer_gets_the_callback_unless_it_has_one_of_ours():
    product.install(run_name="installed")
    trained(Toy(), rows(8), ours=False)
    assert (report()["name"], report()["steps"]) == ("installed", 4)
    built = trained(Toy(), rows(8), ours={"mode": "watch"})
    assert (report()["mode"], sum(hasattr(c, "settings") for c in built.callback_handler.callbacks)) == ("watch", 1)


def test_the_keywords_of_install_hold_for_a_callback_of_the_scripts_own():
    product.install(mode="watch", run_name="installed")
    trained(Toy(), rows(4), ours={"run_name": "own"})
    assert (report()["mode"], report()["name"]) == ("watch", "own")


def take_steps(steps=1, closure=None):
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for _ in range(steps):
        optimizer.step(closure)


def test_the_passes_in_a_closure_are_not_the_optimizers_time():
    product.install()
    take_steps(2, lambda: time.sleep(0.02))
    product.uninstall()
    assert (report()["steps"], report()["seconds"]["optimizer"] < 0.02) == (2, True)


class RowsThatUseTorch(list):
    def __getitem__(self, i):
        torch.nn.Linear(1, 1).to("meta")
        take_steps()
        return super().__getitem__(i)


def train_with_a_worker():
    product.install()
    trained(Toy(), RowsThatUseTorch(rows(4)), ours=False, dataloader_num_workers=1)


def test_a_loaders_worker_opens_no_run_of_its_own():
    processes.apart(train_with_a_worker)
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), report()["verdict"]) == (1, "Finished, healthy.")


def move_a_model():
    torch.nn.Linear(1, 1).to("meta")


def in_a_fork(work, *args):
    child = multiprocessing.get_context("fork").Process(target=work, args=args)
    child.start()
    child.join()
    return child.exitcode


def train_and_then_fork():
    product.install()
    trained(Toy(), rows(4), ours=False)
    assert in_a_fork(move_a_model) == 0


def test_a_process_that_is_forked_after_training_does_not_pass_for_the_job():
    processes.apart(train_and_then_fork)
    assert (len(os.listdir(os.environ["OBSERVATORY_DIR"])), report()["verdict"]) == (1, "Finished, healthy.")


def keep_a_pipeline(fails):
    from tests.support import pipelines

    sys.kept = product.watch(pipelines.transformer_pipeline())
    pipelines.generate(sys.kept)
    assert not fails


def serve_twice():
    import tests.support.pipelines  # noqa: F401

    return [(in_a_fork(keep_a_pipeline, fails), report()["status"]) for fails in (False, True)]


def test_a_pipeline_in_a_forked_process_ends_with_it():
    assert processes.apart(serve_twice) == [(0, "finished"), (1, "failed")]


def step_and_raise(is_caught):
    product.install()
    take_steps()
    try:
        raise KeyError
    except KeyError:
        if not is_caught:
            raise
        traceback.print_exc()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(("is_caught", "ending"), [(False, (1, "failed", "KeyError")), (True, (0, "finished", ""))])
def test_the_error_that_ends_a_child_process_is_recorded(method, is_caught, ending):
    assert processes.apart(ending_of_a_child, method, is_caught) == ending


def ending_of_a_child(method, is_caught):
    (child := multiprocessing.get_context(method).Process(target=step_and_raise, args=(is_caught,))).start()
    child.join()
    return child.exitcode, report()["status"], (report()["error"] or "").partition(" ")[0]


def test_the_report_finds_the_folder_by_the_variable_as_it_was_typed():
    os.environ["OBSERVATORY_DIR"] = f'"{os.environ["OBSERVATORY_DIR"]}" \r'
    trained(Toy(), rows(4))
    assert "Finished, healthy" in observatory("report").stdout


def test_a_wrong_setting_installs_nothing():
    with pytest.raises(product.SettingsError, match="Did you mean 'mode'"):
        product.install(mod="watch")
    trained(Toy(), rows(4), ours=False)
    assert not os.path.exists(os.environ["OBSERVATORY_DIR"])


def test_the_launcher_keeps_arguments_exit_code_and_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (tmp_path / "my script.py").write_text(
        "import sys\nprint(__name__, sys.argv[1:], 'torch' in sys.modules)\nsys.exit(7)"
    )
    os.environ["PYTHONPATH"] = str(tmp_path)
    done = observatory("run", tmp_path / "my script.py", "--help", "--", "-x", "a b", code=7)
    assert done.stdout.splitlines()[-2:] == ["theirs", "__main__ ['--help', '--', '-x', 'a b'] False"]


def test_the_launcher_keeps_signals(tmp_path):
    (tmp_path / "wait.py").write_text("import time\nprint('up', flush=True)\ntime.sleep(60)")
    with subprocess.Popen(command("run", tmp_path / "wait.py"), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_the_launcher_does_not_pass_on_that_python_ignores_sigpipe():
    observatory("run", "sh", "-c", "kill -PIPE $$", code=-signal.SIGPIPE)


@pytest.mark.parametrize(("word", "cause"), [("missing.py", "does not exist"), ("no-such-program", "neither")])
def test_the_launcher_names_what_it_cannot_run(word, cause):
    assert cause in observatory("run", word, code=2).stderr


def test_the_launcher_in_front_of_accelerate_launch(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    script = [ROOT / "tests/support/script.py", tmp_path / "model", tmp_path / "out", "cpu"]
    observatory("run", "accelerate", "launch", "--cpu", "--num_processes=1", *script)
    assert (report()["steps"], report()["moves"][0]["line"].split(":")[0]) == (3, "script.py")


def test_the_doctor_tells_which_exporters_answer():
    with Collector() as collector:
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector.url
        printed = observatory("doctor").stdout
        assert f"OTLP traces at {collector.url}/v1/traces: ok" in printed
        os.environ["OBSERVATORY_PUSHGATEWAY_URL"] = f"http://me:secret@127.0.0.1:{free_port()}"
        printed = observatory("doctor", code=1).stdout
    assert ("FAILS" in printed, "secret" in printed) == (True, False)
    assert all(word in printed for word in ("transformers", "cpu:", "the limit is from", "gradient-inflated"))
    assert "steps-miscounted" not in printed


def test_the_doctor_does_not_wait_for_an_answer_that_trickles():
    def trickle():
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            for _ in range(60):
                connection.sendall(b"H")
                time.sleep(0.5)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=trickle, daemon=True).start()
        os.environ["OBSERVATORY_PUSHGATEWAY_URL"] = f"127.0.0.1:{server.getsockname()[1]}"
        assert "FAILS, no complete answer" in observatory("doctor", code=1).stdout


def test_the_doctor_names_a_port_that_speaks_no_http():
    def answer():
        with server.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b"\0\0\0\4\0\0\0\0\0\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        os.environ["OBSERVATORY_PUSHGATEWAY_URL"] = f"127.0.0.1:{server.getsockname()[1]}"
        assert "FAILS, BadStatusLine" in observatory("doctor", code=1).stdout
