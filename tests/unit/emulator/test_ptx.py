"""Which parameters a kernel can write through, as read from its PTX."""

import pytest

from memleak.emulator.ptx import describe, describe_file

KERNEL = """
.visible .entry run(
    .param .u64 .ptr .global .align 1 run_param_0,
    .param .u64 run_param_1,
    .param .u64 .ptr .global .align 1 run_param_2
)
{
    ld.param.b64 %rd0, [run_param_0];
    ld.param.b64 %rd1, [run_param_1];
    ld.param.b64 %rd2, [run_param_2];
    BODY
}
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ld.global.b32 %r1, [%rd0]; // st.global.b32 [%rd0], %r1;", "run"),
        ("add.s64 %rd3, %rd2, %rd1; @!%p1 st.global.v2.b32 [ %rd3 + 0 ], { %r1, %r2 };", "run 2"),
        ("ld.global.b64 %rd3, [%rd0]; add.s64 %rd4, %rd2, %rd3; st.global.b32 [%rd4], %r1;", "run 2"),
        ("again:\n atom.global.gpu.add.f32 %r1, [%rd0], %r2;", "run 0"),
        ("selp.b64 %rd3, %rd0, %rd2, %p1; red.global.add.u32 [%rd3], 1;", "run 0 2"),
        ("st.shared.b64 [%r1], %rd2; ld.shared.b64 %rd3, [%r2]; st.b32 [%rd3], 0;", "run 2"),
        ("}\n.func helper(.param .b64 p) {\n ld.param.b64 %rd1, [p]; st.global.b32 [%rd1], 0;", "run 0 2"),
        ("st.global.b32 [%rd1], 0;", ""),
        ("ld.global.b64 %rd3, [%rd0]; st.global.b32 [%rd3], 0;", ""),
        ("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd0, {%r1, %r2}], [%r3];", ""),
    ],
)
def test_a_store_is_traced_to_its_parameter_or_may_go_anywhere(body, expected):
    assert describe(KERNEL.replace("BODY", body)) == expected


def test_a_file_without_ptx_may_write_anywhere(tmp_path):
    (path := tmp_path / "kernel.cubin").write_bytes(b"")
    assert describe_file(str(path)) == ""
