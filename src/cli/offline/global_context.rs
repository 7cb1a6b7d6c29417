//! The `globalContextEntries` of a test, which stand in for GlobalContextEntry objects.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use super::fields::Fields;
use crate::engine::LookupError;
use crate::expr::Budget;
use crate::expr::jmespath::Expression;
use crate::k8s::documents;
use crate::k8s::documents::InputError;

const FIELDS: [&str; 6] = [
    "name",
    "data",
    "resources",
    "resourceFiles",
    "fieldPath",
    "projections",
];

#[derive(Default)]
pub(super) struct GlobalContext(BTreeMap<String, Value>);

impl GlobalContext {
    /// An entry with projections is the map of them, as in Kyverno's tests.
    pub(super) fn read(test: &Fields<'_>, folder: &Path) -> Result<Self, InputError> {
        let mut entries = BTreeMap::new();
        for entry in test.children("globalContextEntries", &FIELDS)? {
            let files = entry.texts("resourceFiles")?;
            let filed =
                documents::read(&Vec::from_iter(files.iter().map(|file| folder.join(file))))?;
            let listed = entry.list("resources")?.iter().cloned();
            let resources = listed.chain(filed.into_iter().map(|document| document.value));
            let mut data = entry
                .get("data")
                .cloned()
                .unwrap_or_else(|| resources.collect());
            if entry.get("fieldPath").is_some() {
                data = search(&entry, "fieldPath", &data)?;
            }
            let projections = entry.children("projections", &["name", "path"])?;
            if !projections.is_empty() {
                let project = |projection: &Fields<'_>| {
                    Ok((
                        projection.required_text("name")?,
                        search(projection, "path", &data)?,
                    ))
                };
                data = projections
                    .iter()
                    .map(project)
                    .collect::<Result<_, InputError>>()?;
            }
            entries.insert(entry.required_text("name")?, data);
        }
        Ok(Self(entries))
    }

    pub(super) fn get(&self, name: &str, projection: &str) -> Result<Value, LookupError> {
        let absent =
            |what| LookupError::NotFound(format!("the test's globalContextEntries have no {what}"));
        let data = self.0.get(name).ok_or_else(|| absent(name.to_owned()))?;
        let found = if projection.is_empty() {
            Some(data)
        } else {
            data.get(projection)
        };
        found
            .cloned()
            .ok_or_else(|| absent(format!("{name}.{projection}")))
    }
}

fn search(fields: &Fields<'_>, name: &str, data: &Value) -> Result<Value, InputError> {
    let path = Expression::parse(&fields.required_text(name)?)
        .map_err(|error| fields.error(name, error.to_string()))?;
    let found = path.search(data, &Budget::default());
    Ok(found
        .map_err(|error| fields.error(name, error.to_string()))?
        .into_value())
}
