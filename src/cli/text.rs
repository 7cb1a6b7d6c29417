//! Tables and colours for a terminal.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use tabwriter::TabWriter;

pub(super) const BOLD: Style = Style::new().bold();
pub(super) const RED: Style = AnsiColor::Red.on_default();
pub(super) const GREEN: Style = AnsiColor::Green.on_default();
pub(super) const YELLOW: Style = AnsiColor::Yellow.on_default();

pub(super) fn paint(colour: bool, style: Style, text: &str) -> String {
    let style = if colour { style } else { Style::new() };
    format!("{style}{text}{style:#}")
}

/// Replaces control characters, so that text from a manifest cannot control the terminal.
pub(super) fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// As in `1 rule` and `2 rules`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn indented(width: usize, text: &str) -> String {
    let indent = |line| format!("{:width$}{line}\n", "");
    text.lines().map(indent).collect()
}

pub(super) fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    aligned(std::iter::once(heading.map(str::to_owned)).chain(rows)).join("\n") + "\n"
}

/// One line for each row, with its columns aligned.
pub(super) fn aligned(rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> Vec<String> {
    let write = || -> io::Result<Vec<u8>> {
        let mut table = TabWriter::new(Vec::new()).minwidth(0).ansi(true);
        for row in rows {
            let cells = row.as_ref().iter();
            let cells = Vec::from_iter(cells.map(|cell| cell.replace(['\t', '\n'], " ")));
            writeln!(table, "{}", cells.join("\t"))?;
        }
        table.into_inner().map_err(io::Error::other)
    };
    // Writing to memory cannot fail.
    let bytes = write().unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    text.lines()
        .map(|line| line.trim_end().to_owned())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_under_colour_wide_letters_and_line_breaks() {
        let red = paint(true, RED, "no");
        let rows = [[&*red, "a\tb\nc", "x"], ["pass", "名前", ""], ["", "", "z"]];
        assert_eq!(
            aligned(rows.map(|row| row.map(str::to_owned))),
            [
                "\x1b[31mno\x1b[0m    a b c  x",
                "pass  名前",
                "             z"
            ]
        );
        assert_eq!(paint(false, RED, "no"), "no");
    }
}
