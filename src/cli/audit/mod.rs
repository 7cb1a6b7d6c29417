//! The commands for an auditor, which only read: `report` and `denials`.

mod denials;
mod report;

pub(super) use denials::DenialsCommand;
pub(super) use report::ReportCommand;

use serde_json::Value;

use super::cluster_access::ContextArgs;
use super::text::{aligned, printable};
use super::{console, flags};
use crate::k8s::documents::InputError;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    #[value(alias = "text")]
    Table,
    Json,
    Csv,
}

#[derive(clap::Args)]
struct AuditArgs {
    /// Only this namespace [default: all of them, or the context's if you may not read all]
    #[arg(short, long, value_name = "NAME", value_parser = flags::namespace)]
    namespace: Option<String>,
    /// Every namespace, whatever --namespace says, and an error if you may not read them
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// The form of the output
    #[arg(
        short,
        long,
        value_name = "FORMAT",
        value_enum,
        default_value = "table"
    )]
    output: Format,
    #[command(flatten)]
    cluster: ContextArgs,
}

impl AuditArgs {
    /// Empty for all of them.
    fn namespace(&self) -> &str {
        let named = self.namespace.as_deref().filter(|_| !self.all_namespaces);
        named.unwrap_or_default()
    }

    /// Whether the context's namespace will do for someone who may not read them all.
    fn may_narrow(&self) -> bool {
        self.namespace.is_none() && !self.all_namespaces
    }

    /// `rows` begin with the heading.
    fn print(&self, json: &Value, rows: Vec<Vec<String>>, if_none: &str) -> Result<(), InputError> {
        let lines = match self.output {
            Format::Json => vec![format!("{json:#}")],
            Format::Csv => Vec::from_iter(rows.iter().map(|row| csv_line(row))),
            Format::Table if rows.len() < 2 => {
                return console::write(std::io::stderr(), &format!("{if_none}\n"));
            }
            Format::Table => aligned(rows.iter().enumerate().map(|(place, row)| {
                Vec::from_iter(row.iter().map(|cell| match cell.as_str() {
                    "" => "<none>".to_owned(),
                    cell if place == 0 => cell.to_uppercase(),
                    cell => printable(cell),
                }))
            })),
        };
        console::print(&(lines.join("\n") + "\n"))
    }
}

fn csv_line(row: &[String]) -> String {
    let field = |cell: &String| {
        let mut cell = printable(cell);
        // A spreadsheet would run it as a formula.
        if cell.trim_start().starts_with(['=', '+', '-', '@']) {
            cell.insert(0, '\'');
        }
        match cell.contains([',', ';', '"']) {
            true => format!("\"{}\"", cell.replace('"', "\"\"")),
            false => cell,
        }
    };
    Vec::from_iter(row.iter().map(field)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_a_spreadsheet() {
        let row = ["plain", "a,\"b\"", "=1+1", "\t@x", "a;=b", "two\nlines", ""];
        assert_eq!(
            csv_line(&row.map(str::to_owned)),
            "plain,\"a,\"\"b\"\"\",'=1+1,' @x,\"a;=b\",two lines,"
        );
    }
}
