//! Our declarations against the installed header, as the C compiler sees it.

use std::fmt::Write as _;
use std::io::Write as _;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use anyverbs_device::SrqReport;
use anyverbs_transport::{QpCap, Sge};

use super::{attributes, context, objects, ucma, umad, work};

/// A structure's name and size, and the offset of each field.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize)]);

/// Types of other crates that are used in place of C structures.
const EXTERNAL_LAYOUTS: &[Layout] = &[
    (
        "ibv_sge",
        size_of::<Sge>(),
        &[("length", offset_of!(Sge, length)), ("lkey", offset_of!(Sge, key))],
    ),
    (
        "ibv_srq_attr",
        size_of::<SrqReport>(),
        &[("max_sge", offset_of!(SrqReport, sges)), ("srq_limit", offset_of!(SrqReport, limit))],
    ),
    (
        "ibv_qp_cap",
        size_of::<QpCap>(),
        &[
            ("max_recv_wr", offset_of!(QpCap, receives)),
            ("max_send_sge", offset_of!(QpCap, send_sges)),
            ("max_recv_sge", offset_of!(QpCap, receive_sges)),
            ("max_inline_data", offset_of!(QpCap, inline)),
        ],
    ),
];

#[test]
fn every_field_lies_where_the_header_has_it() {
    let mut source = String::from(
        "#include <infiniband/verbs.h>\n#include <rdma/rdma_user_cm.h>\n#include <rdma/ib_user_mad.h>\n",
    );
    for (name, size, fields) in [
        attributes::LAYOUTS,
        context::LAYOUTS,
        objects::LAYOUTS,
        ucma::LAYOUTS,
        umad::LAYOUTS,
        work::LAYOUTS,
        EXTERNAL_LAYOUTS,
    ]
    .concat()
    {
        // Later releases add fields: to this table at its front, and to the others at their ends.
        let grown = if name == "verbs_context" {
            format!("(sizeof(struct {name}) - {size})")
        } else {
            "0".into()
        };
        writeln!(source, "_Static_assert(sizeof(struct {name}) >= {size}, \"{name}\");").unwrap();
        for (field, offset) in fields {
            writeln!(source, "_Static_assert(offsetof(struct {name}, {field}) == {offset} + {grown}, \"{name}.{field}\");").unwrap();
        }
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
