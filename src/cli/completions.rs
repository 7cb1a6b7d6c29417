//! `kubegate completions`.

use clap_complete::Shell;

use super::console::{self, CommandResult};

const EXAMPLES: &str = "\
Examples:
  source <(kubegate completions bash)
  kubegate completions zsh > \"${fpath[1]}/_kubegate\"
  kubegate completions fish > ~/.config/fish/completions/kubegate.fish";

/// Print a shell's completion script
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Completions {
    /// The shell to complete in
    shell: Shell,
}

impl Completions {
    pub(super) fn run(self) -> CommandResult {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::command(), "kubegate", &mut script);
        console::print(&String::from_utf8_lossy(&script))?;
        Ok(true)
    }
}
