//! `anyverbs run`: becomes the command, with the library preloaded.

use std::ffi::{CString, OsString, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{env, io, ptr};

use anyhow::Context;

use crate::settings::Settings;
use crate::{library, reach};

#[derive(clap::Args)]
pub struct Run {
    #[command(flatten)]
    settings: Settings,

    /// The command and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    /// Returns only if the command cannot be started, with the status that a shell would give.
    pub fn exec(self) -> anyhow::Result<c_int> {
        let library = library::unpack().context("cannot unpack the preload library")?;
        let ours = self.settings.variables(&library)?;
        if let Some(obstacle) = reach::obstacle(&self.command[0]) {
            anyverbs_device::report(format_args!("warning: {obstacle}"));
        }
        let inherited =
            env::vars_os().filter(|(name, _)| ours.iter().all(|(ours, _)| name != ours));
        let variables =
            inherited.chain(ours.iter().map(|(name, value)| (name.into(), value.clone())));
        let environment = variables
            .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
        let arguments = self.command.iter().map(|word| CString::new(word.clone().into_vec()));

        let error = exec(
            &arguments.collect::<Result<Vec<_>, _>>()?,
            &environment.collect::<Result<Vec<_>, _>>()?,
        );
        let (status, cause, cure) = match error.kind() {
            io::ErrorKind::NotFound => {
                (127, "command not found".into(), "check its spelling and PATH, or install it")
            }
            _ => (126, error.to_string(), "check that it is an executable file"),
        };
        anyverbs_device::report(format_args!("cannot run {:?}: {cause}; {cure}", self.command[0]));
        Ok(status)
    }
}

/// The standard library's `exec` would reset SIGPIPE, which is the caller's to choose.
#[allow(unsafe_code)]
fn exec(arguments: &[CString], environment: &[CString]) -> io::Error {
    let pointers = |words: &[CString]| {
        words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>()
    };
    let (arguments, environment) = (pointers(arguments), pointers(environment));
    // SAFETY: both are lists of C strings that end in null.
    unsafe { libc::execvpe(arguments[0], arguments.as_ptr(), environment.as_ptr()) };
    io::Error::last_os_error()
}
