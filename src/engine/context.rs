//! Loads a context entry, when an expression first asks for it.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use serde_json::{Value, json};

use super::images::{self, Registry};
use super::lookups::{Confined, LookupError, ServiceCall};
use super::scope::View;
use crate::expr::EvalError;
use crate::policy::{
    ApiCall, ContextEntry, Endpoint, EntrySource, Query, SecretName, Text, Tree, Variable,
};

/// Starts the error of an entry that could not be loaded.
/// How many entries may be waiting on one another.
const MAX_CHAIN: u32 = 24;
/// The stack that they may take together. Each waits inside an expression that may itself be deep,
/// so their number alone does not keep them within the smallest thread's 2 MiB.
const MAX_STACK_BYTES: usize = 512 << 10;
/// The most API and service calls of one rule, which a `foreach` can multiply.
const MAX_CALLS: u32 = 256;

pub(super) type Loaded = Arc<Value>;

/// Counts what the step budget does not: calls, and depth.
#[derive(Default)]
pub(super) struct Meter {
    calls: Cell<u32>,
    depth: Cell<u32>,
    /// Where the stack stood when the outermost level began.
    stack_base: Cell<usize>,
}

/// Holds one level of depth until it is dropped.
pub(super) struct Depth<'m>(&'m Cell<u32>);

impl Drop for Depth<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get().saturating_sub(1));
    }
}

impl Meter {
    pub(super) fn forget_calls(&self) {
        self.calls.set(0);
    }

    pub(super) fn descend(&self) -> Result<Depth<'_>, EvalError> {
        let marker = 0_u8;
        let position = std::ptr::from_ref(&marker).addr();
        if self.depth.get() == 0 {
            self.stack_base.set(position);
        } else if position.abs_diff(self.stack_base.get()) > MAX_STACK_BYTES {
            return Err(EvalError::Limit(format!(
                "context entries that wait on one another need more than the limit of {} KiB of stack",
                MAX_STACK_BYTES >> 10
            )));
        }
        count(
            &self.depth,
            MAX_CHAIN,
            "context entries that wait on one another",
        )?;
        Ok(Depth(&self.depth))
    }
}

fn count(counter: &Cell<u32>, limit: u32, what: &str) -> Result<(), EvalError> {
    if counter.get() >= limit {
        return Err(EvalError::Limit(format!(
            "the rule needs more than the limit of {limit} {what}"
        )));
    }
    counter.set(counter.get() + 1);
    Ok(())
}

impl View<'_> {
    pub(super) fn load(&self, entry: &ContextEntry) -> Result<Loaded, EvalError> {
        let _depth = self.run().meter.descend()?;
        let loaded = match &entry.source {
            EntrySource::Variable(variable) => self.variable_entry(variable).map(Arc::new),
            EntrySource::ConfigMap { name, namespace } => self.config_map(name, namespace.as_ref()),
            EntrySource::ApiCall(call) => self.api_call(call).map(Arc::new),
            EntrySource::Global { name, query } => self.global(name, query.as_ref()),
            EntrySource::ImageRegistry {
                reference,
                query,
                secrets,
            } => self
                .image_data(reference, query.as_ref(), secrets)
                .map(Arc::new),
        };
        (self.run()).explain(|scribe| scribe.entry(self, entry, &loaded));
        // Even a missing key is a failed load from here on, which `||` must not hide.
        loaded.map_err(|error| match error {
            EvalError::Limit(_) => error,
            _ => EvalError::Load {
                name: entry.name.to_string(),
                cause: error.to_string(),
            },
        })
    }

    fn owned(&self, tree: &Tree) -> Result<Value, EvalError> {
        let value = self.tree(tree)?;
        self.run().budget.spend_copy(&value)?;
        Ok(value.into_owned())
    }

    fn variable_entry(&self, variable: &Variable) -> Result<Value, EvalError> {
        let default = variable
            .default
            .as_ref()
            .map(|tree| self.owned(tree))
            .transpose()?;
        let found = match (&variable.value, &variable.query) {
            (Some(value), Some(query)) => self
                .tree(value)
                .and_then(|value| self.search(query, &value)),
            (Some(value), None) => self.owned(value),
            (None, Some(query)) => self
                .for_query(query)
                .query(query)
                .map(|found| found.into_value()),
            (None, None) => Ok(Value::Null),
        };
        let value = match (found, default) {
            (Err(error @ EvalError::Limit(_)), _) | (Err(error), None) => return Err(error),
            (Ok(Value::Null), Some(default)) if variable.value.is_none() => default,
            (Err(_), Some(value)) | (Ok(value), _) => value,
        };
        if value.is_null() {
            return Err(EvalError::Other(
                "it evaluated to null; give it a `default`".to_owned(),
            ));
        }
        self.run().budget.spend_copy(&value)?;
        Ok(value)
    }

    fn config_map(&self, name: &Text, namespace: Option<&Text>) -> Result<Loaded, EvalError> {
        let lookups = Confined::new(self.run());
        let written = namespace
            .map(|namespace| self.text(namespace))
            .transpose()?;
        let namespace = written
            .as_deref()
            .filter(|text| !text.is_empty())
            .or(lookups.namespace())
            .unwrap_or("default");
        let name = self.text(name)?;
        let found = (lookups.config_map(namespace, &name)).map_err(|error| match error {
            LookupError::OutsideNamespace(_) => error.into(),
            _ => EvalError::Other(format!("ConfigMap {namespace}/{name}: {error}")),
        })?;
        Ok(match found.get("data") {
            Some(_) => found,
            None => Arc::new(json!({"data": null, "metadata": found.get("metadata")})),
        })
    }

    fn global(&self, name: &Text, query: Option<&Query>) -> Result<Loaded, EvalError> {
        let name = self.text(name)?;
        let (entry, projection) = name.split_once('.').unwrap_or((&name, ""));
        let value = Confined::new(self.run()).global_context(entry, projection)?;
        let unknown = || EvalError::Other(format!("there is no GlobalContextEntry {entry}"));
        let value = value.ok_or_else(unknown)?;
        match query {
            Some(query) => self.search(query, &value).map(Arc::new),
            None => Ok(value),
        }
    }

    fn image_data(
        &self,
        reference: &Text,
        query: Option<&Query>,
        secrets: &[SecretName],
    ) -> Result<Value, EvalError> {
        count(&self.run().meter.calls, MAX_CALLS, "API calls")?;
        let data =
            images::for_context(&Registry::new(self.run(), secrets), &self.text(reference)?)?;
        self.run().budget.spend_copy(&data)?;
        match query {
            Some(query) => self.search(query, &data),
            None => Ok(data),
        }
    }

    fn api_call(&self, call: &ApiCall) -> Result<Value, EvalError> {
        let answer = match (self.send(call)?, &call.default) {
            (Ok(answer), _) => answer,
            (Err(error @ LookupError::OutsideNamespace(_)), _) | (Err(error), None) => {
                return Err(error.into());
            }
            (Err(_), Some(default)) => return self.owned(default),
        };
        let value = match &call.query {
            Some(query) => self.search(query, &answer)?,
            None => answer,
        };
        self.run().budget.spend_copy(&value)?;
        Ok(value)
    }

    /// The inner result is the call's own, which `default` may replace.
    fn send(&self, call: &ApiCall) -> Result<Result<Value, LookupError>, EvalError> {
        let lookups = Confined::new(self.run());
        count(&self.run().meter.calls, MAX_CALLS, "API calls")?;
        let body = call
            .body
            .as_ref()
            .map(|body| self.owned(body))
            .transpose()?;
        let text = |text| self.text(text).map(Cow::into_owned);
        Ok(match &call.endpoint {
            Endpoint::ApiServer(path) => lookups.api_call(&self.text(path)?, body.as_ref()),
            Endpoint::Service {
                url,
                ca_bundle,
                headers,
            } => {
                let headers = headers
                    .iter()
                    .map(|(key, value)| Ok((key.clone(), text(value)?)));
                lookups.service_call(&ServiceCall {
                    url: text(url)?,
                    ca_bundle: ca_bundle.as_ref().map(text).transpose()?,
                    headers: headers.collect::<Result<_, EvalError>>()?,
                    body,
                })
            }
        })
    }
}
