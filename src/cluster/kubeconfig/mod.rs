//! Kubeconfig files, read as kubectl reads them.
//!
//! Entries stay plain JSON, so that an edit keeps the fields that we do not know.

mod credentials;
mod fields;
mod file;
mod in_cluster;
mod oidc;
mod plugin;
pub(crate) mod proxy_context;
mod server;
mod splice;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::k8s::documents::InputError;
use crate::k8s::pointer::{items, text};
use file::File;

/// One of a kubeconfig's lists of named entries.
#[derive(Clone, Copy)]
struct NamedList {
    list: &'static str,
    /// The field of an entry that holds its settings.
    body: &'static str,
}

impl NamedList {
    const fn new(list: &'static str, body: &'static str) -> Self {
        Self { list, body }
    }
}

const CLUSTERS: NamedList = NamedList::new("clusters", "cluster");
const CONTEXTS: NamedList = NamedList::new("contexts", "context");
const USERS: NamedList = NamedList::new("users", "user");

/// The fields of a cluster or a user that name a file.
const FILE_FIELDS: [&str; 4] = [
    "/certificate-authority",
    "/client-certificate",
    "/client-key",
    "/tokenFile",
];

/// Merged kubeconfig files. The first one to define a name, or the current context, wins.
pub(crate) struct Files(Vec<File>);

/// What one context names, with every path absolute.
#[derive(Clone, Default)]
pub(crate) struct Context {
    pub(crate) name: String,
    pub(crate) namespace: String,
    cluster: Value,
    user: Value,
    /// The file that defines the user, and the user's name. `None` for a pipe, which cannot be reread.
    user_entry: Option<(PathBuf, String)>,
}

impl Files {
    /// `given`, or else those in `KUBECONFIG`, or else `~/.kube/config`.
    pub(crate) fn read(given: Option<&Path>) -> Result<Self, InputError> {
        if let Some(path) = given {
            return Ok(Self(vec![File::read(path)?]));
        }
        let paths = usual_paths();
        let mut files = Vec::new();
        for path in paths.iter().filter(|path| is_present(path)) {
            files.push(File::read(path)?);
        }
        if files.is_empty() {
            return Err(InputError(format!(
                "there is no kubeconfig at {paths:?}; name one with --kubeconfig or KUBECONFIG"
            )));
        }
        Ok(Self(files))
    }

    pub(crate) fn in_memory(content: Value) -> Self {
        Self(vec![File::in_memory(content)])
    }

    /// The current context or, in a Pod with no kubeconfig, its service account.
    pub(crate) fn current_or_in_cluster(given: Option<&Path>) -> Result<Context, InputError> {
        let has_none = || given.is_none() && !usual_paths().iter().any(|path| is_present(path));
        match Context::in_cluster().filter(|_| has_none()) {
            Some(context) => Ok(context),
            None => Self::read(given)?.context(None),
        }
    }

    /// An error that names these files.
    fn error(&self, cause: &str) -> InputError {
        let paths = self.0.iter().map(|file| file.path.to_string_lossy());
        InputError(format!("{}: {cause}", Vec::from_iter(paths).join(", ")))
    }

    /// The index of the file that defines `name`, and the entry's settings.
    fn find(&self, section: NamedList, name: &str) -> Option<(usize, &Value)> {
        self.0.iter().enumerate().find_map(|(index, file)| {
            let entries = items(&file.content, &format!("/{}", section.list));
            let entry = entries.iter().find(|entry| text(entry, "/name") == name)?;
            Some((index, entry.get(section.body).unwrap_or(&Value::Null)))
        })
    }

    fn require(&self, section: NamedList, name: &str) -> Result<(usize, &Value), InputError> {
        let missing = || self.error(&format!("there is no {} named {name:?}", section.body));
        self.find(section, name).ok_or_else(missing)
    }

    /// The index of the file that sets the current context, and its name.
    fn current(&self) -> Option<(usize, &str)> {
        let names = self
            .0
            .iter()
            .map(|file| text(&file.content, "/current-context"));
        names.enumerate().find(|(_, name)| !name.is_empty())
    }

    /// Without a `name`, the current context.
    pub(crate) fn context(&self, name: Option<&str>) -> Result<Context, InputError> {
        let name = name.or_else(|| Some(self.current()?.1)).ok_or_else(|| {
            self.error("there is no current context; set one with `kubectl config use-context`")
        })?;
        let (_, context) = self.require(CONTEXTS, name)?;
        let user_name = text(context, "/user");
        let home = self.find(USERS, user_name).and_then(|it| self.0.get(it.0));
        let home = home.filter(|file| file.path.is_file());
        let user = match user_name {
            "" => serde_json::json!({}),
            user => self.resolved(USERS, user)?,
        };
        let namespace = Some(text(context, "/namespace")).filter(|name| !name.is_empty());
        Ok(Context {
            name: name.to_owned(),
            namespace: namespace.unwrap_or("default").to_owned(),
            cluster: self.resolved(CLUSTERS, text(context, "/cluster"))?,
            user,
            user_entry: home.map(|file| (file.path.clone(), user_name.to_owned())),
        })
    }

    /// An entry without its empty fields, and with paths taken from its own file's folder.
    fn resolved(&self, section: NamedList, name: &str) -> Result<Value, InputError> {
        let (index, settings) = self.require(section, name)?;
        let mut fields = settings.as_object().cloned().unwrap_or_default();
        fields.retain(|_, value| !value.is_null() && *value != "");
        let mut settings = Value::Object(fields);
        let file = self
            .0
            .get(index)
            .and_then(|file| std::path::absolute(&file.path).ok());
        let folder = file.as_deref().and_then(Path::parent);
        let folder = folder.unwrap_or(Path::new(""));
        // A bare command is looked up on PATH.
        let command =
            Some("/exec/command").filter(|command| text(&settings, command).contains('/'));
        for pointer in FILE_FIELDS.into_iter().chain(command) {
            if let Some(Value::String(path)) = settings.pointer_mut(pointer) {
                *path = folder.join(&*path).to_string_lossy().into_owned();
            }
        }
        Ok(settings)
    }
}

fn usual_paths() -> Vec<PathBuf> {
    match std::env::var_os("KUBECONFIG") {
        Some(list) if !list.is_empty() => std::env::split_paths(&list).collect(),
        _ => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
    }
}

/// An inaccessible path counts as present, so that reading it reports the reason.
fn is_present(path: &Path) -> bool {
    !matches!(path.try_exists(), Ok(false))
}

/// The content of a cluster's or context's named extension.
fn extension<'a>(settings: &'a Value, name: &str) -> Option<&'a Value> {
    let mut extensions = items(settings, "/extensions").iter();
    extensions
        .find(|entry| text(entry, "/name") == name)?
        .get("extension")
}
