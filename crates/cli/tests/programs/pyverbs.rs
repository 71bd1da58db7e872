//! rdma-core's own test suite, as Debian ships it.

use anyverbs_rig::{Cmd, Hosts, Link, Result};

use crate::support::ANYVERBS;

const SUITE: &str = "/usr/share/doc/rdma-core/tests";

#[test]
fn rdma_cores_suite_has_no_failure_and_few_skips() -> Result<()> {
    let hosts = Hosts::new(ANYVERBS, Link::SharedMemory)?;
    let folder = hosts.stage.scratch()?;
    // Those left out are for two vendors' own interfaces.
    let unpack = r#"cp -r "$0" "$1" && cd "$1/tests" && gunzip -r . && rm test_*mlx5* test_*efa*"#;
    Cmd::line("sh -c").args([unpack, SUITE]).arg(&folder).run()?;

    let run = r#"cd "$0/tests" && PYTHONPATH="$0" exec /usr/bin/python3 run_tests.py -v"#;
    let suite = hosts.server.on_device(Cmd::line("sh -c").arg(run).arg(&folder));
    let output = suite.spawn()?.wait_within(4 * anyverbs_rig::WAIT_TIMEOUT)?;
    let after = |prefix: &str| -> Option<u32> {
        let rest = output.stderr.lines().rev().find_map(|line| line.strip_prefix(prefix))?;
        rest.split([' ', ')']).next()?.parse().ok()
    };
    // The verdict is "OK" only without failures and errors.
    let counts = after("Ran ").zip(after("OK (skipped="));
    assert!(counts.is_some_and(|(ran, skipped)| ran - skipped >= 135), "{output}");
    Ok(())
}
