"""A data set runs no code without allow_pickle, and reads nothing outside its path."""

import base64
import errno
import io
import json
import os
import pickle
import shutil

import gymnasium as gym
import h5py
import minari
import msgpack
import numpy as np
import pyarrow as pa
import pytest
import ray.data.extensions  # It registers Ray's Arrow types.
import ray.rllib  # noqa: F401
from minari.data_collector import EpisodeBuffer
from PIL import Image
from pyarrow import parquet as pq

from rllib_mabuffers import StepReplay

from .helpers import flat, rows_of, transitions
from .test_importing import as_hdf5, as_minari, as_parquet

pytestmark = pytest.mark.filterwarnings("ignore:::minari")

PICKLED = "ray.data.arrow_pickled_object"


class Touches:
    def __init__(self, marker):
        self.marker = str(marker)

    def __reduce__(self):
        return os.makedirs, (self.marker, 0o700, True)


@pytest.fixture
def payload(tmp_path):
    """A pickle that creates a marker. The test fails if that is there at its end."""
    yield pickle.dumps(Touches(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


def assert_refused(source, message, **options):
    replay = StepReplay(99)
    before = replay.get_state()
    with pytest.raises(ValueError, match=message):
        replay.add_dataset(source, **options)
    assert replay.get_state() == before
    with pytest.raises(ValueError, match=message):
        StepReplay(99, demonstrations=source)


def imported(source, **options):
    replay = StepReplay(99)
    replay.add_dataset(source, **options)
    return replay


def edit_metadata(directory, change):
    path = directory / "data" / "metadata.json"
    metadata = json.loads(path.read_text())
    change(metadata)
    path.write_text(json.dumps(metadata))


def replace_column(directory, layout, field, values):
    """Change the last episode of a Minari data set in an Arrow layout."""
    path = max(directory.glob(f"data/*/*.{layout}"))
    if layout == "parquet":
        table = pq.ParquetFile(path).read()
    else:
        table = pa.ipc.open_file(path.read_bytes()).read_all()
    table = table.select([name for name in table.schema.names if name != field.name])
    table = table.append_column(field, pa.array(values, field.type))
    with (pq.ParquetWriter if layout == "parquet" else pa.ipc.new_file)(path, table.schema) as file:
        file.write_table(table)


# Code.


def typed(name, kind=None, description=b""):
    about = {"ARROW:extension:name": name, "ARROW:extension:metadata": description}
    return pa.field("extra", kind or pa.large_binary(), metadata=about)


def with_column(path, field, values):
    table = pa.table({name: list(own) for name, own in flat([len(values)]).items()})
    pq.write_table(table.append_column(field, pa.array(values, field.type)), path)
    return path


@pytest.mark.parametrize("layout", ["parquet", "arrow"])
def test_pickled_infos_in_minari_need_permission(layout, payload, tmp_path, monkeypatch):
    directory = as_minari(tmp_path, monkeypatch, [5], data_format=layout)
    infos = pa.field("infos", pa.struct([typed(PICKLED)]))
    replace_column(directory, layout, infos, [{"extra": payload}] * 5)
    assert_refused(directory, f"{PICKLED}.*allow_pickle=True")
    assert not (tmp_path / "ran").exists()
    assert len(imported(directory, allow_pickle=True)) == 4
    list(minari.MinariDataset(directory / "data"))  # Minari's own reader does run the pickle.
    (tmp_path / "ran").rmdir()


@pytest.mark.parametrize(
    "name", [PICKLED, "ray.data.arrow_tensor_v2", "arrow.py_extension_type", "anyone.else"]
)
@pytest.mark.parametrize(
    "nest",
    [
        lambda field: field,
        lambda field: pa.field("extra", pa.list_(field)),
        lambda field: pa.field("extra", pa.struct({"deep": pa.large_list(pa.struct([field]))})),
        lambda field: pa.field("extra", pa.map_(pa.string(), field)),
    ],
    ids=["column", "list", "struct", "map"],
)
def test_an_extension_type_is_found_at_any_depth_in_any_file(name, nest, payload, tmp_path):
    with_column(tmp_path / "a.parquet", pa.field("extra", pa.int8()), [0, 0])
    field = typed(name, pa.large_list(pa.float32()), payload)
    with_column(tmp_path / "b.parquet", nest(field), [None, None])
    assert_refused(tmp_path, f"b.parquet.*{name}.*allow_pickle=True")


def test_a_type_that_the_user_has_registered_is_not_asked(tmp_path):
    asked = []

    class Own(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int8(), "tests.own")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, description):
            asked.append(description)
            return cls()

    path = with_column(tmp_path / "rows", typed("tests.own", pa.int8()), [1, 2])
    pa.register_extension_type(Own())
    try:
        assert_refused(path, "allow_pickle=True")
        assert not asked
        assert len(imported(path, allow_pickle=True)) == 2
        assert asked
    finally:
        pa.unregister_extension_type("tests.own")


@pytest.mark.parametrize("spelling", ["long tag", "second value", "old framing"])
def test_no_spelling_of_the_schema_hides_a_type(spelling, payload, tmp_path):
    field = typed("ray.data.arrow_tensor_v2", pa.large_list(pa.float32()), payload)
    content = with_column(tmp_path / "rows", field, [[1.0]]).read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    head, key, rest = content[start:-8].partition(b"ARROW:schema")
    schema, tail = rest[3:].split(b"\0", 1)
    harmless = base64.b64encode(pa.schema({"obs": pa.int8()}).serialize())

    def value(text):
        return bytes([len(text) & 127 | 128, len(text) >> 7]) + text

    pair = {
        "long tag": b"\x08\x04" + value(schema),
        "second value": b"\x18" + value(harmless) + b"\x08\x04" + value(schema),
        "old framing": b"\x18" + value(base64.b64encode(base64.b64decode(schema)[4:])),
    }[spelling]
    footer = head + key + pair + b"\0" + tail
    ending = len(footer).to_bytes(4, "little") + b"PAR1"
    (tmp_path / "rows").write_bytes(content[:start] + footer + ending)
    assert_refused(tmp_path / "rows", "allow_pickle=True")


def test_plain_extension_types_and_mere_mentions_need_no_permission(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3), np.float32))
    table = pa.table({name: list(own) for name, own in flat([2]).items()} | {PICKLED[9:]: tensors})
    pq.write_table(table.replace_schema_metadata({"note": PICKLED}), tmp_path / "rows")
    assert transitions(imported(tmp_path / "rows")) == rows_of(flat([2]))


@pytest.mark.parametrize(
    "array",
    [
        {b"kind": b"O", b"type": "<f8"},
        {b"kind": b"", b"type": "|O"},
        {b"kind": b"V", b"type": [["member", "|O"]]},
        {b"type": {"names": ["member"], "formats": ["O"]}},
    ],
)
def test_no_form_of_object_array_is_decoded_in_a_recording(array, payload, tmp_path):
    packed = msgpack.packb({"infos": array | {b"nd": True, b"shape": [0], b"data": payload}})
    pq.write_table(pa.table({"item": [packed]}), tmp_path / "episodes")
    assert_refused(tmp_path / "episodes", "allow_pickle=True|malformed")


def test_minaris_metadata_names_no_code_and_no_path(tmp_path, monkeypatch):
    directory, marker = as_minari(tmp_path, monkeypatch, [5]), tmp_path / "ran"
    arguments = {"file": str(marker), "mode": "w"}
    spec = gym.envs.registration.EnvSpec("Any-v0", "builtins:open", kwargs=arguments).to_json()
    edit_metadata(directory, lambda own: own.update(env_spec=spec, eval_env_spec=spec))
    edit_metadata(directory, lambda own: own.update(dataset_id="../absent-v0"))
    (tmp_path / "namespace_metadata.json").write_text("This is not read.")
    assert len(imported(directory)) == 4
    edit_metadata(directory, lambda own: own.update(data_format="os.system"))
    assert_refused(directory, "malformed")
    edit_metadata(directory, lambda own: own.update(action_space=None))
    assert_refused(directory, "not Minari's")
    edit_metadata(directory, lambda own: own.pop("action_space"))
    assert_refused(directory, "allow_pickle=True")
    assert not marker.exists()


@pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
def test_minaris_images_are_read_only_as_jpeg(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    frames = np.random.default_rng(0).integers(255, size=(3, 32, 32, 3), dtype=np.uint8)
    episode = EpisodeBuffer(
        observations={"views": (list(frames),)},
        actions=[0, 1],
        rewards=[1.0, 1.0],
        terminations=[False, True],
        truncations=[False, False],
    )
    views = gym.spaces.Tuple([gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)])
    made = minari.create_dataset_from_buffers(
        "see-v0",
        [episode],
        observation_space=gym.spaces.Dict(views=views),
        action_space=gym.spaces.Discrete(2),
        data_format=layout,
    )
    (held,) = imported(directory := tmp_path / "see-v0").iter_episodes()
    assert held["obs"]["views"][0].dtype == np.uint8
    assert np.array_equal(held["obs"]["views"][0], made[0].observations["views"][0][:-1])

    Image.fromarray(frames[0]).save(script := io.BytesIO(), "EPS")
    if layout == "hdf5":
        with h5py.File(directory / "data" / "main_data.hdf5", "a") as file:
            del (group := file["episode_0/observations/views"])["_index_0"]
            group["_index_0"] = [np.frombuffer(script.getvalue(), np.uint8)] * 3
    else:
        rows = [{"views": {"0": script.getvalue()}}] * 3
        replace_column(directory, layout, pa.field("observations", pa.array(rows).type), rows)
    assert_refused(directory, "no JPEG")


def test_an_hdf5_plugin_needs_permission_and_built_in_filters_do_not(tmp_path):
    with h5py.File(path := as_hdf5(flat([2]), tmp_path), "a") as file:
        for name in ("gzip", "lzf"):
            file.create_dataset(name, data=[1, 2], compression=name, shuffle=True, fletcher32=True)
    assert len(imported(path)) == 2
    with h5py.File(path, "a") as file:
        file.create_dataset("metadata/more", (9,), "i1", compression=400, allow_unknown_filter=True)
    assert_refused(path, "'metadata/more' needs the plugin for filter 400.*allow_pickle=True")
    assert len(imported(path, allow_pickle=True)) == 2


def test_hdf5_bytes_are_never_taken_for_objects(tmp_path):
    kind = h5py.h5t.create(h5py.h5t.OPAQUE, 8)
    kind.set_tag(b"NUMPY:|O")
    with h5py.File(path := as_hdf5(flat([2]), tmp_path), "a") as file:
        h5py.h5d.create(file.id, b"extra", kind, h5py.h5s.create_simple((2,)))
    assert_refused(path, "'extra' has raw bytes", allow_pickle=True)


# Other files.


def external_storage(file, name, values, other):
    values.tofile(other)
    file.create_dataset(name, values.shape, values.dtype, external=[(other, 0, values.nbytes)])


def external_link(file, name, values, other):
    with h5py.File(other, "w") as outside:
        outside["values"] = values
    file[name] = h5py.ExternalLink(other, "values")


def soft_link_through_an_external_one(file, name, values, other):
    with h5py.File(other, "w") as outside:
        outside["values"] = values
    file["metadata/door"] = h5py.ExternalLink(other, "/")
    file[name] = h5py.SoftLink("/metadata/door/values")


def virtual(file, name, values, other):
    with h5py.File(other, "w") as outside:
        outside["values"] = values
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource(other, "values", values.shape)
    file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize("is_minari", [False, True], ids=["flat", "minari"])
@pytest.mark.parametrize(
    "refer", [external_storage, external_link, soft_link_through_an_external_one, virtual]
)
def test_hdf5_that_refers_to_another_file_is_refused(refer, is_minari, tmp_path, monkeypatch):
    if is_minari:
        source = as_minari(tmp_path, monkeypatch, [5, 5])
        path, name = source / "data" / "main_data.hdf5", "episode_1/observations/at"
    else:
        source = path = as_hdf5(flat([5]), tmp_path)
        name = "observations"
    with h5py.File(path, "a") as file:
        values = file[name][()]
        del file[name]
        refer(file, name, values, str(tmp_path / "other"))
    for allow_pickle in (False, True):
        assert_refused(source, "another file. Copy the values", allow_pickle=allow_pickle)


def test_hdf5_may_refer_to_itself(tmp_path):
    with h5py.File(path := as_hdf5(flat([5]), tmp_path), "a") as file:
        for name in ("observations", "actions"):
            file.move(name, f"metadata/{name}")
        file["observations"] = h5py.SoftLink("/metadata/observations")
        layout = h5py.VirtualLayout((5,), int)
        layout[:] = h5py.VirtualSource(".", "metadata/actions", (5,))
        file.create_virtual_dataset("actions", layout)
        file["metadata/root"] = file["/"]
    assert transitions(imported(path)) == rows_of(flat([5]))


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("hdf5", "data"),
        ("hdf5", "data/metadata.json"),
        ("hdf5", "data/main_data.hdf5"),
        ("arrow", "data/1"),
        ("parquet", "data/1/part-0.parquet"),
    ],
)
def test_a_link_out_of_a_minari_data_set_is_named(layout, name, tmp_path, monkeypatch):
    directory = as_minari(tmp_path, monkeypatch, [5, 5], data_format=layout)
    (directory / name).symlink_to((directory / name).rename(tmp_path / "walk-v0-blob"))
    assert_refused(directory, f"{name}' is a link to .*blob.*cp -rL", allow_pickle=True)
    assert len(imported(shutil.copytree(directory, tmp_path / "copy"))) == 8
    if name in ("data", "data/main_data.hdf5"):
        assert len(imported(directory / name)) == 8


def test_a_link_that_stays_inside_hides_nothing(payload, tmp_path, monkeypatch):
    directory = as_minari(tmp_path, monkeypatch, [5], data_format="arrow")
    (directory / "data" / "0").rename(directory / "moved")
    (directory / "data" / "0").symlink_to("../moved")
    assert len(imported(directory)) == 4
    infos = pa.field("infos", pa.struct([typed(PICKLED)]))
    replace_column(directory, "arrow", infos, [{"extra": payload}] * 5)
    assert_refused(directory, "allow_pickle=True")
    (directory / "moved" / "more.arrow").symlink_to(tmp_path / "other")
    assert_refused(directory, "more.arrow' is a link")


def test_only_the_link_that_was_typed_may_lead_out_of_parquet_files(tmp_path):
    (directory := tmp_path / "set").mkdir()
    (directory / "a.parquet").symlink_to(as_parquet(flat([3]), directory))
    (tmp_path / "typed").symlink_to(directory)
    assert len(imported(tmp_path / "typed")) == 3
    (directory / "b.parquet").symlink_to(as_parquet(flat([2]), tmp_path))
    assert_refused(tmp_path / "typed", r"b\.parquet' is a link")
    assert len(imported(directory / "b.parquet")) == 2


def test_a_folder_that_cannot_be_listed_hides_nothing(tmp_path, monkeypatch):
    """Permissions do not bind root, so they are simulated."""
    directory, scandir = as_minari(tmp_path, monkeypatch, [5]), os.scandir
    (directory / "locked").mkdir()

    def unless_locked(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", unless_locked)
    with pytest.raises(PermissionError):
        imported(directory)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Nor can it be entered.
    assert len(imported(directory)) == 4


def test_a_folder_named_like_home_is_not_home(tmp_path, monkeypatch):
    for place, steps in [(tmp_path / "home", 2), (tmp_path / "set" / "~", 3)]:
        place.mkdir(parents=True)
        as_parquet(flat([steps]), place).rename(place / "rows.parquet")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "set")
    assert len(imported(".")) == 3
