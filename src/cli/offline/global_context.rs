//! The `globalContextEntries` of a test, which stand in for GlobalContextEntry objects.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use serde_json::{Map, Value};

use super::fields::Fields;
use super::suite::paths;
use crate::engine::{GlobalValue, LookupError};
use crate::expr::Budget;
use crate::expr::jmespath::Expression;
use crate::k8s::credential;
use crate::k8s::documents::{self, InputError};

const FIELDS: [&str; 6] = [
    "name",
    "data",
    "resources",
    "resourceFiles",
    "fieldPath",
    "projections",
];

#[derive(Default)]
pub(super) struct GlobalContext(BTreeMap<String, GlobalValue>);

impl GlobalContext {
    /// An entry with projections is the map of them, as in Kyverno's tests.
    pub(super) fn read(test: &Fields<'_>, folder: &Path) -> Result<Self, InputError> {
        let mut entries = BTreeMap::new();
        for entry in test.children("globalContextEntries", &FIELDS)? {
            let in_files = documents::read(&paths(&entry, "resourceFiles", folder)?)?;
            let listed = entry.list("resources")?.iter().cloned();
            let resources = listed.chain(in_files.into_iter().map(|document| document.value));
            let mut data = entry.get("data").cloned().unwrap_or(resources.collect());
            let holds_credential = credential::in_object(&data);
            if entry.get("fieldPath").is_some() {
                data = search(&entry, "fieldPath", &data)?;
            }
            let mut projected = Map::new();
            for projection in entry.children("projections", &["name", "path"])? {
                let name = projection.required_text("name")?;
                projected.insert(name, search(&projection, "path", &data)?);
            }
            if !projected.is_empty() {
                data = projected.into();
            }
            let data = Arc::new(data);
            entries.insert(
                entry.required_text("name")?,
                GlobalValue {
                    data,
                    holds_credential,
                },
            );
        }
        Ok(Self(entries))
    }

    pub(super) fn get(
        &self,
        name: &str,
        projection: &str,
    ) -> Result<Option<GlobalValue>, LookupError> {
        let mut found = self.0.get(name).cloned();
        if let Some(found) = found.as_mut().filter(|_| !projection.is_empty()) {
            let absent = format!("the test's globalContextEntries have no {name}.{projection}");
            let part = found.data.get(projection).cloned();
            found.data = Arc::new(part.ok_or(LookupError::NotFound(absent))?);
        }
        Ok(found)
    }
}

fn search(fields: &Fields<'_>, name: &str, data: &Value) -> Result<Value, InputError> {
    let path = Expression::parse(&fields.required_text(name)?)
        .map_err(|error| fields.error(name, error.to_string()))?;
    match path.search(data, &Budget::default()) {
        Ok(found) => Ok(found.into_value()),
        Err(error) => Err(fields.error(name, error.to_string())),
    }
}
