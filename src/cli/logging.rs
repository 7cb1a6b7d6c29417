//! The log of `kubegate serve`.

use tracing::Level;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

pub(super) fn start(format: LogFormat) {
    // RUST_LOG sets only our own level: libraries would log whole objects, Secrets included.
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let mut entries = wanted.rsplit(',');
    let level = entries.find_map(|entry| entry.trim_start_matches("kubegate=").parse().ok());
    let filter = EnvFilter::new(format!("off,kubegate={}", level.unwrap_or(Level::INFO)));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_writer(std::io::stderr);
    match format {
        LogFormat::Text => logs
            .with_ansi(super::console::has_colour(&std::io::stderr()))
            .init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}
