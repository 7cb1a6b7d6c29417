//! The flags for a request's user, and for the labels of its namespace.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser as NonEmpty;

use crate::cli::offline::User;
use crate::cluster::overrides::NamespaceLabel;
use crate::k8s::documents::InputError;
use crate::proxy::completed_user;

#[derive(clap::Args)]
pub(super) struct SenderArgs {
    /// The user who sends the requests, in Kyverno's format
    #[arg(short, long, value_name = "FILE")]
    userinfo: Option<PathBuf>,

    /// The name of the user who sends the requests
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    user: Option<String>,

    /// A group of the user
    #[arg(long = "group", value_name = "NAME", value_parser = NonEmpty::new())]
    groups: Vec<String>,

    /// A Role that the user holds
    #[arg(long = "role", value_name = "NAMESPACE:NAME", value_parser = role)]
    roles: Vec<String>,

    /// A ClusterRole that the user holds
    #[arg(long = "cluster-role", value_name = "NAME", value_parser = NonEmpty::new())]
    cluster_roles: Vec<String>,

    /// A label of every namespace, or of the one named
    #[arg(
        long = "namespace-label",
        alias = "namespace-labels",
        value_name = "[NAMESPACE:]KEY=VALUE",
        value_delimiter = ','
    )]
    pub(super) labels: Vec<NamespaceLabel>,
}

fn role(text: &str) -> Result<String, &'static str> {
    match text.split_once(':') {
        Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => Ok(text.to_owned()),
        _ => Err("expected NAMESPACE:NAME; a ClusterRole goes in --cluster-role"),
    }
}

impl SenderArgs {
    /// The user in `--userinfo`, plus the other flags. `--user` adds the groups that the server implies.
    pub(super) fn user(&self) -> Result<Option<User>, InputError> {
        let from_file = self.userinfo.as_deref().map(User::read).transpose()?;
        let lists = [&self.groups, &self.roles, &self.cluster_roles];
        if self.user.is_none() && lists.iter().all(|list| list.is_empty()) {
            return Ok(from_file);
        }
        let mut user = from_file.unwrap_or_default();
        if let Some(name) = &self.user {
            user.info.username.clone_from(name);
            user.info = completed_user(user.info);
        }
        for group in &self.groups {
            if !user.info.groups.contains(group) {
                user.info.groups.push(group.clone());
            }
        }
        user.roles.roles.extend_from_slice(&self.roles);
        (user.roles.cluster_roles).extend_from_slice(&self.cluster_roles);
        Ok(Some(user))
    }
}
