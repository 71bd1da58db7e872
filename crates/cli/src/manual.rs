//! The man page and shell completions, made from the command's own definitions.

use std::io::Write;

use clap_mangen::Man;

pub fn completions(mut command: clap::Command, shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "anyverbs", &mut script);
    crate::print(&script)
}

/// One page, with a section for each command.
pub fn man_page(command: clap::Command) -> anyhow::Result<()> {
    let mut command = command.disable_help_subcommand(true);
    command.build();
    let (mut page, top) = (Vec::new(), Man::new(command.clone()));
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    top.render_synopsis_section(&mut page)?;
    describe_commands(&command, &mut page)?;
    crate::print(&page)
}

fn describe_commands(parent: &clap::Command, page: &mut Vec<u8>) -> std::io::Result<()> {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        let (man, mut text) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut text)?;
        man.render_description_section(&mut text)?;
        man.render_options_section(&mut text)?;
        let name = command.get_bin_name().unwrap_or(command.get_name());
        writeln!(page, ".SH \"{}\"", name.to_uppercase())?;
        writeln!(page, "{}", String::from_utf8_lossy(&text).replace(".SH ", ".SS "))?;
        describe_commands(command, page)?;
    }
    Ok(())
}
