//! `anyverbs env`: the variables of `anyverbs run`, for a shell to evaluate.

use std::os::unix::ffi::OsStrExt;

use anyhow::Context;

use crate::library;
use crate::settings::Settings;

pub fn print(settings: Settings) -> anyhow::Result<()> {
    let library = library::on_disk().context(
        "no temporary folder can hold the preload library; set TMPDIR to one that is writable, not mounted noexec, and either sticky or closed to other users, or use `anyverbs run`",
    )?;
    let mut script = Vec::new();
    for (name, value) in settings.variables(&library)?.0 {
        let value = shlex::bytes::try_quote(value.as_bytes())?;
        script.extend([b"export ", name.as_bytes(), b"=", &value, b"\n"].concat());
    }
    crate::print(&script)
}
