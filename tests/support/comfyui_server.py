"""A real ComfyUI on the CPU, with this repository as a node, and a client that does what the browser would."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

SUPPORT = Path(__file__).parent
PROJECT = SUPPORT.parents[1]

_HOST, _PATIENCE_SECONDS = "127.0.0.1", 300
_MODELS = (
    "checkpoints/sd_xl_base_1.0.safetensors",
    "diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors",
    "text_encoders/umt5_xxl_fp8_e4m3fn_scaled.safetensors",
    "vae/wan_2.1_vae.safetensors",
)


def install(base):
    """Fills ComfyUI's base directory, and gives the node's folder."""
    node = base / "custom_nodes/anyattn"
    shutil.copytree(PROJECT / "src", node / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("__init__.py", "prestartup_script.py", "pyproject.toml"):
        shutil.copy(PROJECT / name, node)
    shutil.copy(SUPPORT / "comfyui_tiny.py", node.parent)
    for name in _MODELS:
        (base / "models" / name).parent.mkdir(parents=True)
        (base / "models" / name).touch()
    return node


def start(script, base, flags, output, **variables):
    offline = ["--cpu", "--disable-api-nodes", "--database-url", "sqlite:///:memory:", "--base-directory", base]
    return subprocess.Popen(
        [os.environ.get("COMFYUI_PYTHON", sys.executable), script, *offline, *flags],
        cwd=os.environ["COMFYUI_DIR"],
        env={**os.environ, "PYTHONPATH": "", "HF_HUB_OFFLINE": "1", **variables},
        stdout=output,
        stderr=subprocess.STDOUT,
        text=True,
    )


@contextlib.contextmanager
def serving(base, *flags):
    install(base)
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        port = probe.getsockname()[1]
    log = base / "server.log"
    with (
        log.open("w") as file,
        start("main.py", base, ["--listen", _HOST, "--port", str(port), *flags], file) as process,
    ):
        try:
            server = Server(process, port, log)
            server.wait_for(lambda: "To see the GUI" in server.log())
            yield server
        finally:
            process.kill()


class Server:
    def __init__(self, process, port, log):
        self._process, self._port, self._log = process, port, log
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, find):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := find()):
            assert self._process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.1)
        return found

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with self._opener.open(f"http://{_HOST}:{self._port}/{path}", data, _PATIENCE_SECONDS) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as refusal:
            raise AssertionError(refusal.read().decode()) from None

    def load(self, path):
        """The prompt of a saved workflow. Its nodes are named by their types, and repeated types by their ids too."""
        workflow, names, prompt = json.loads(path.read_text()), {}, {}
        for node in workflow["nodes"]:
            names[node["id"]] = node["type"] + (f" {node['id']}" if node["type"] in names.values() else "")
        sources = {link[0]: [names[link[1]], link[2]] for link in workflow["links"]}
        for node in workflow["nodes"]:
            inputs = {each["name"]: sources[each["link"]] for each in node["inputs"]}
            values, kinds = list(node["widgets_values"]), self.ask(f"object_info/{node['type']}")[node["type"]]["input"]
            for name, (_, *details) in (kinds["required"] | kinds.get("optional", {})).items():
                if name not in inputs and values:
                    inputs[name] = values.pop(0)
                    if details and details[0].get("control_after_generate"):
                        values.pop(0)
            assert not values
            prompt[names[node["id"]]] = inputs
        return prompt

    def run(self, prompt):
        """`prompt` has each node's inputs, under its type and perhaps a number. Gives what each node shows."""
        nodes = {name: {"class_type": name.split()[0], "inputs": inputs} for name, inputs in prompt.items()}
        queued = self.ask("prompt", {"prompt": nodes})
        assert not queued["node_errors"]
        history = self.wait_for(lambda: self.ask(f"history/{queued['prompt_id']}"))[queued["prompt_id"]]
        assert history["status"]["completed"], history["status"]["messages"][-1]
        return history["outputs"]
