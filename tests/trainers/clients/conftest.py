"""One server for other projects' clients, which may reach nothing but loopback."""

import ipaddress
import os
import socket

import pytest

from tests.server.serving import serving
from tests.tiny import BOS, EOS, open_engine, tiny_model, tiny_tokenizer

os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """A library may swallow the error, so the attempt fails the test too."""
    attempts, connect, resolve = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        try:
            is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
        except ValueError:
            is_loopback = False
        if not is_loopback:
            attempts.append(host)
            raise OSError(f"{host} is not loopback")

    def connect_on_loopback(self, address):
        if self.family != socket.AF_UNIX:
            check(address[0])
        return connect(self, address)

    def resolve_loopback(host, *arguments, **options):
        check(host.decode() if isinstance(host, bytes) else host)
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket.socket, "connect", connect_on_loopback)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    yield
    assert attempts == []


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model(bos_token_id=BOS, eos_token_id=EOS).save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def served(folder):
    with open_engine(folder, max_adapters=2) as engine:
        yield engine


@pytest.fixture(scope="session")
def url(served):
    with serving(served) as http:
        yield str(http.base_url)


@pytest.fixture(scope="session")
def masking_url(served):
    """With the flags that trainers on vLLM ask for."""
    with serving(served, logprobs_mode="processed_logprobs", return_sampling_mask=True) as http:
        yield str(http.base_url)
