"""The undocumented parts of FFCV, WebDataset, submitit and W&B that their adapters rely on.

If one of these fails after an upgrade, it names what the adapter must now do without.
"""

import inspect
import io
import pkgutil
import tarfile

import pytest

from sharding.loaders.ffcv_cutter import DECODE_TYPES, RESIZE_TYPES
from sharding.packs import beton
from sharding.sources.webdataset_adapter import expand_braces, tar_writer
from tests.data.material import needs_ffcv


def parameters(name):
    return " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)


@needs_ffcv
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("memory_allocator:MemoryAllocator", "fname offset_start page_size"),
        ("writer:handle_sample", "sample dest_ix field_names metadata allocator fields"),
        ("writer:DatasetWriter.prepare", "self"),
        ("writer:DatasetWriter.finalize", "self allocations"),
    ],
)
def test_ffcvs_internals_take_what_the_adapter_passes(name, expected):
    beton.adapter()
    assert parameters(f"ffcv.{name}") == expected


@needs_ffcv
def test_ffcvs_native_functions_take_the_arguments_that_the_decoder_passes():
    adapter = beton.adapter()
    native = adapter.ffcv.libffcv
    assert native.lib._name == adapter.LIBRARY
    assert (native.ctypes_imdecode.argtypes, native.ctypes_resize.argtypes) == (DECODE_TYPES, RESIZE_TYPES)
    assert adapter.IMAGE_MODES == {"jpg": 0, "raw": 1}


def test_webdatasets_expand_urls_reads_braces_and_its_writer_takes_a_fixed_time():
    assert expand_braces("http://127.0.0.1/a-{08..10}.tar") == [f"http://127.0.0.1/a-{n:02}.tar" for n in (8, 9, 10)]
    with tar_writer(file := io.BytesIO()) as writer:
        writer.write({"__key__": "a", "cls": b"3"})
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
        assert [(member.name, member.mtime) for member in tar] == [("a.cls", 0)]


def test_submitit_builds_its_script_where_the_adapter_looks():
    from submitit import SlurmExecutor

    assert parameters("submitit:SlurmExecutor._make_submission_file_text") == "self command uid"
    assert isinstance(SlurmExecutor._submitit_command_str, property)
    assert parameters("submitit:SlurmExecutor._get_job_id_from_submission_command") == "string"
    assert "map_count" in parameters("submitit.slurm.slurm:_make_sbatch_string").split()
    assert issubclass(pkgutil.resolve_name("submitit.core.utils:FailedJobError"), Exception)


def test_wandb_has_the_private_settings_that_the_adapter_sets():
    import wandb

    assert {"x_disable_meta", "x_disable_stats", "x_save_requirements"} <= wandb.Settings.model_fields.keys()
