//! `apply --output`: a format to print, or a folder for the objects that the rules made.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use clap::builder::{EnumValueParser, PossibleValue, TypedValueParser};

use crate::k8s::documents::InputError;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum ApplyFormat {
    /// Violations, and a diff of each mutation and generated object
    Text,
    /// Every result
    Json,
    /// Every result, as JUnit XML
    Junit,
    /// The manifests that are not denied, after mutation, then generated objects and patched targets; violations go to standard error
    Yaml,
}

#[derive(Clone)]
pub(super) struct Output {
    pub(super) format: ApplyFormat,
    pub(super) folder: Option<PathBuf>,
}

#[derive(Clone)]
pub(super) struct OutputParser;

impl TypedValueParser for OutputParser {
    type Value = Output;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Output, clap::Error> {
        // A misspelt format must not become a folder.
        let is_folder = value.as_encoded_bytes().contains(&b'/') || Path::new(value).is_dir();
        let (format, folder) = match EnumValueParser::new().parse_ref(command, argument, value) {
            Ok(format) => (format, None),
            Err(_) if is_folder => (ApplyFormat::Text, Some(value.into())),
            Err(error) => return Err(error),
        };
        Ok(Output { format, folder })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let formats = <ApplyFormat as clap::ValueEnum>::value_variants().iter();
        Some(Box::new(
            formats.filter_map(clap::ValueEnum::to_possible_value),
        ))
    }
}

/// Writes each YAML document to the file of its name. Only the owner may read a new one, since it
/// may hold a Secret.
pub(super) fn write_files(folder: &Path, documents: &[(String, String)]) -> Result<(), InputError> {
    let mut files: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for (name, document) in documents {
        let name = name.replace(|c: char| !c.is_alphanumeric() && !"-.".contains(c), "_");
        files.entry(name + ".yaml").or_default().push(document);
    }
    let failure = |path: &Path, error| InputError(format!("--output: {}: {error}", path.display()));
    fs::create_dir_all(folder).map_err(|error| failure(folder, error))?;
    for (name, documents) in files {
        let (path, mut options) = (folder.join(name), OpenOptions::new());
        (options.write(true).create(true).truncate(true).mode(0o600))
            .open(&path)
            .and_then(|mut file| file.write_all(documents.join("---\n").as_bytes()))
            .map_err(|error| failure(&path, error))?;
    }
    Ok(())
}
