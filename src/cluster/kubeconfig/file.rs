//! One kubeconfig file, and atomic edits to it.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{CLUSTERS, CONTEXTS, NamedList, USERS, splice};
use crate::k8s::documents::InputError;
use crate::k8s::pointer::text;
use crate::k8s::{documents, yaml};

pub(super) struct File {
    pub(super) path: PathBuf,
    /// With the edits so far.
    pub(super) content: Value,
    as_read: Vec<u8>,
    documents: usize,
    /// The file's own text with the edits so far, while they can be made in place.
    spliced: Option<String>,
    is_changed: bool,
}

impl File {
    pub(super) fn read(path: &Path) -> Result<Self, InputError> {
        let name = path.display().to_string();
        let as_read = fs::read(path).map_err(|error| InputError(format!("{name}: {error}")))?;
        let documents = documents::parse(&name, &as_read)?;
        let content = documents.first().map_or(json!({}), |it| it.value.clone());
        let is_list = |section: NamedList| {
            let list = content.get(section.list);
            list.is_none_or(|list| list.is_array() || list.is_null())
        };
        if !content.is_object()
            || !matches!(text(&content, "/kind"), "" | "Config")
            || ![CLUSTERS, CONTEXTS, USERS].into_iter().all(is_list)
        {
            return Err(InputError(format!("{name}: this is not a kubeconfig")));
        }
        Ok(Self {
            path: path.to_owned(),
            content,
            documents: documents.len(),
            spliced: String::from_utf8(as_read.clone()).ok(),
            as_read,
            is_changed: false,
        })
    }

    /// A kubeconfig with no file behind it, which cannot be written.
    pub(super) fn in_memory(content: Value) -> Self {
        Self {
            path: PathBuf::new(),
            content,
            as_read: Vec::new(),
            documents: 1,
            spliced: None,
            is_changed: false,
        }
    }

    /// Adds an entry, or replaces the settings of the one with its name.
    pub(super) fn put(&mut self, section: NamedList, name: &str, settings: Value) {
        let listed = self.content.get(section.list).and_then(Value::as_array);
        let mut entries = listed.cloned().unwrap_or_default();
        let index = entries.iter().position(|it| text(it, "/name") == name);
        let mut entry = match index {
            Some(index) => entries.remove(index),
            None => json!({"name": name}),
        };
        if entry.get(section.body) == Some(&settings) {
            return;
        }
        if let Some(fields) = entry.as_object_mut() {
            fields.insert(section.body.to_owned(), settings);
        }
        let text = self.spliced.take();
        self.spliced = text.and_then(|text| splice::item(&text, section.list, index, &entry));
        entries.insert(index.unwrap_or(entries.len()), entry);
        self.change(&json!({section.list: entries}));
    }

    pub(super) fn set(&mut self, key: &str, value: &str) {
        if self.content.get(key).is_none_or(|current| current != value) {
            let text = self.spliced.take();
            self.spliced = text.map(|text| splice::field(&text, key, &value.into()));
            self.change(&json!({key: value}));
        }
    }

    fn change(&mut self, patch: &Value) {
        json_patch::merge(&mut self.content, patch);
        self.is_changed = true;
    }

    /// Writes the edits to a temporary file, ready to be renamed. `None` if there are no edits.
    pub(super) fn stage(&self) -> Result<Option<StagedFile>, InputError> {
        if !self.is_changed {
            return Ok(None);
        }
        self.try_stage().map(Some).map_err(|cause| {
            let path = self.path.display();
            InputError(format!(
                "{path} is unchanged: {cause}; --print shows what to add"
            ))
        })
    }

    fn try_stage(&self) -> io::Result<StagedFile> {
        let text = self.text()?;
        let metadata = fs::metadata(&self.path)?;
        if !metadata.is_file() || metadata.permissions().readonly() {
            return Err(io::Error::other("it is not a writable file"));
        }
        let lock = Lock::take(&self.path)?;
        // Resolves symlinks, so that the rename does not replace one.
        let target = self.path.canonicalize()?;
        if fs::read(&target)? != self.as_read {
            return Err(io::Error::other("another program has just written to it"));
        }
        let mut draft = tempfile::NamedTempFile::new_in(target.parent().unwrap_or(&target))?;
        let own = draft.as_file().metadata()?;
        if (own.uid(), own.gid()) != (metadata.uid(), metadata.gid()) {
            fchown(draft.as_file(), Some(metadata.uid()), Some(metadata.gid()))?;
        }
        draft.as_file().set_permissions(metadata.permissions())?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(StagedFile {
            draft,
            target,
            _lock: lock,
        })
    }

    /// The new text: edited in place if that parses to the intended content, or else rewritten.
    fn text(&self) -> io::Result<String> {
        if self.documents > 1 {
            return Err(io::Error::other("it holds more than one document"));
        }
        let forms = match serde_json::from_slice::<Value>(&self.as_read) {
            Ok(_) => [None, Some(format!("{:#}\n", self.content))],
            Err(_) => [self.spliced.clone(), Some(yaml::to_string(&self.content))],
        };
        let is_faithful = |text: &String| {
            documents::parse("", text.as_bytes())
                .is_ok_and(|read| matches!(&read[..], [only] if only.value == self.content))
        };
        let faithful = forms.into_iter().flatten().find(is_faithful);
        faithful.ok_or_else(|| io::Error::other("it cannot be rewritten without loss"))
    }
}

/// A file's new text, on disk beside it.
pub(super) struct StagedFile {
    draft: tempfile::NamedTempFile,
    target: PathBuf,
    _lock: Lock,
}

impl StagedFile {
    pub(super) fn commit(self) -> Result<PathBuf, InputError> {
        match self.draft.persist(&self.target) {
            Ok(_) => Ok(self.target),
            Err(failure) => Err(InputError(format!(
                "{}: {}",
                self.target.display(),
                failure.error
            ))),
        }
    }
}

/// The lock that kubectl takes to edit a kubeconfig.
struct Lock(PathBuf);

impl Lock {
    fn take(file: &Path) -> io::Result<Self> {
        let path = file.with_added_extension("lock");
        let failed = |error| io::Error::other(format!("cannot take {}: {error}", path.display()));
        fs::File::create_new(&path).map_err(failed)?;
        Ok(Self(path))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Nothing can be done about a failure here.
        let _ = fs::remove_file(&self.0);
    }
}
