"""What every function shares: the arrays that it takes, `out=`, streams, graphs and its errors."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oxide as ox
from oxide import DeviceBuffer, library
from tests.support.numerics import assert_same

X = np.linspace(-1, 1, 5000, dtype=np.float32).reshape(50, 100)


def test_it_is_loaded_on_demand():
    script = "import sys, oxide; assert 'oxide.library' not in sys.modules; oxide.library.relu"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_has_no_unsafe_code():
    sources = [path.read_text() for path in Path(library.__file__).parent.glob("*.py")]
    assert sources and not any("unsafe" in source or "unchecked" in source for source in sources)


def test_out_and_stream_on_each_device(device):
    stream, x = ox.Stream(), DeviceBuffer.from_host(X)
    out, host = DeviceBuffer.empty(X.shape, ox.f32), np.zeros((100, 50), np.float32)
    assert library.relu(x, out=out, stream=stream) is out
    assert_same(library.relu(out, out=host.T), np.maximum(X, 0))
    assert (np.maximum(X, 0) == host.T).all()
    assert library.relu(x).device == device


def test_the_sanitizer_finds_nothing():
    with ox.Device("cpu", sanitize=True):
        a = np.ones((70, 35), np.float32)
        assert_same(library.matmul(a, library.transpose(a)), a @ a.T)


@pytest.mark.parametrize("device_name", ["cpu"], indirect=True)
def test_torch_tensors_are_used_in_place(device):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(X).bfloat16()
    out = torch.zeros(100, 50, dtype=torch.bfloat16).T
    result = library.relu(x, out=out)
    assert torch.equal(out, x.relu()) and out._version > 0
    assert torch.from_dlpack(result).data_ptr() == out.data_ptr()
    with pytest.raises(ValueError, match="overlaps `x`"):
        library.relu(x[:2], out=x[1:3])
    with pytest.raises(ValueError, match="requires gradients"):
        library.relu(x.requires_grad_())


def test_calls_can_be_captured():
    x = DeviceBuffer.zeroed(X.shape, ox.f32)
    with ox.Graph() as graph:
        result = library.relu(library.relu(x))
    x.copy_from(X)
    graph.replay()
    assert_same(result, np.maximum(X, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: library.softmax(x, out=x), "softmax: `out` overlaps `x`"),
        (lambda x: library.relu(x, out=x[::-1]), "relu: `out` overlaps `x`"),
        (lambda x: library.sum(x, 0, out=x[3]), "`out` overlaps `x`"),
        (lambda x: library.layer_norm(X, x[0], out=x), "`out` overlaps `weight`"),
        (lambda x: library.relu(X, out=x.T), r"has shape \(50, 100\), but `out` has shape \(100, 50\)"),
        (lambda x: library.argmax(X, 0, out=x[0]), "holds i64, but `out` holds f32"),
        (lambda x: library.relu(x, out=np.broadcast_to(X[0], X.shape)), "read-only"),
        (lambda x: library.relu(x, out=[0]), "`out` must be an array"),
        (lambda x: library.relu([1.0]), "`x` must be an array, not a list"),
        (lambda x: library.relu(np.ma.masked_less(X, 0)), "masked"),
        (lambda x: library.gelu(np.arange(3)), "must hold f16, bf16, f32 or f64, not i64"),
        (lambda x: library.sum(np.array(["a"])), "cannot hold <U1"),
        (lambda x: library.max(np.zeros(2, complex)), "not c128"),
        (lambda x: library.sum(x, dtype=ox.i32), "cannot be summed as i32"),
        (lambda x: library.sum(x, 2), "axis 2 is out of range"),
        (lambda x: library.sum(x, (0, -2)), "twice"),
        (lambda x: library.softmax(x, 1.0), "an axis is an integer"),
        (lambda x: library.elu(x, "1"), "`alpha` must be a number"),
        (lambda x: library.hard_tanh(x, 1, 0), "must not be above"),
        (lambda x: library.map(x, x), "must be a function"),
        (lambda x: library.map(lambda v: v / 2, x, dtype=ox.i32), "a result of i32"),
        (lambda x: library.map(lambda v, w: v, x), "one parameter for each array"),
        (lambda x: library.map(abs, x, x.T), "do not broadcast"),
        (lambda x: library.layer_norm(x, X[:, 0]), r"`weight` has shape \(50,\)"),
        (lambda x: library.rms_norm(x, eps=-1), "must not be negative"),
        (lambda x: library.matmul(x, x), "rows of 100 would meet columns of 50"),
        (lambda x: library.matmul(x, X.T.astype(float)), "`a` holds f32, but `b` holds f64"),
        (lambda x: library.matmul(x, x.T, beta=1), "there is none"),
        (lambda x: library.matmul(np.arange(2), np.arange(2), alpha=0.5), "must be whole"),
        (lambda x: library.compact(x, X), "`keep` must hold booleans"),
        (lambda x: library.compact(x, X[0] > 0), "`keep` has shape"),
        (lambda x: library.histogram(x, 0, (0, 1)), "positive"),
        (lambda x: library.histogram(x, [2, 1]), "increas"),
        (lambda x: library.transpose(x, (0,)), "each of the 2 axes"),
    ],
)
def test_bad_input_names_the_callers_line_and_changes_nothing(call, message):
    x = DeviceBuffer.from_host(X)
    with pytest.raises(ox.OxideError, match=message) as caught:
        call(x)
    assert isinstance(caught.value, ValueError) and "lambda x: library." in str(caught.value)
    assert_same(x, X)


def test_a_freed_buffer_and_a_foreign_device_are_refused():
    with DeviceBuffer.from_host(X) as x, pytest.raises(ValueError, match="is on"), ox.Device("cpu", sanitize=True):
        library.relu(x)
    with pytest.raises(ox.UseAfterFreeError):
        library.relu(x)
