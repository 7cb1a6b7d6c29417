//! Decides whether `match` and `exclude` hold for a request.

use super::lookups::Facts;
use super::request::Request;
use crate::expr::glob::Glob;
use crate::k8s::attributes::UserInfo;
use crate::policy::{Filter, FilterRole, Filters, Rule, Subject, has_pairs};

/// Whose request a filter's identity fields are tested against.
#[derive(Clone, Copy)]
pub(super) enum Requester {
    /// The request's own user.
    Actual,
    /// Someone whom no filter names.
    Unlisted,
}

pub(super) struct FilterMatcher<'a> {
    pub(super) request: &'a Request,
    pub(super) facts: &'a Facts<'a>,
    pub(super) requester: Requester,
}

impl FilterMatcher<'_> {
    /// The error is that of a lookup on which the answer depends.
    pub(super) fn matches_rule(&self, rule: &Rule) -> Result<bool, String> {
        let [matching, excluding] = rule.filter_roles();
        Ok(self.block(&rule.matches, matching)? && !self.block(&rule.excludes, excluding)?)
    }

    pub(super) fn block(&self, block: &Filters, role: FilterRole) -> Result<bool, String> {
        for filter in &block.filters {
            if self.filter(filter, role)? != block.needs_all {
                return Ok(!block.needs_all);
            }
        }
        Ok(block.needs_all && !block.filters.is_empty())
    }

    /// Fields that may need a lookup come last.
    pub(super) fn filter(&self, filter: &Filter, role: FilterRole) -> Result<bool, String> {
        if filter.is_resource_rule {
            return self.resource_rule(filter);
        }
        Ok(filter.admits(self.request.target())
            && (filter.operations.is_empty() || !self.request.is_pass())
            && self.object(filter, role)
            && self.namespace(filter, role)?
            && self.identity(filter, role)?)
    }

    /// In Kubernetes' rules either object may satisfy the selector, a Namespace is tested by its own
    /// labels, and any other cluster-wide object passes the namespace selector.
    fn resource_rule(&self, filter: &Filter) -> Result<bool, String> {
        let (request, target) = (self.request, self.request.target());
        let objects = [request.object(), request.old_object()];
        let is_picked = filter.admits(target)
            && (filter.names.is_empty()
                || filter.names.iter().any(|name| name.matches(request.name())))
            && filter.selector.as_ref().is_none_or(|selector| {
                request.hides_old_object()
                    || objects
                        .iter()
                        .any(|object| object.get("metadata").is_some() && selector.matches(object))
            });
        Ok(match &filter.namespace_selector {
            Some(selector) if is_picked && target.is_namespace() => {
                selector.matches(request.subject())
            }
            Some(selector) if is_picked && !target.namespace.is_empty() => {
                selector.matches(self.facts.namespace(request)?)
            }
            _ => is_picked,
        })
    }

    fn object(&self, filter: &Filter, role: FilterRole) -> bool {
        let subject = || self.request.subject();
        let names_subject = |globs: &[Glob]| {
            globs.is_empty()
                || globs
                    .iter()
                    .any(|it| it.matches(self.request.subject_name()))
        };
        let annotations = || subject().get("metadata")?.get("annotations");
        names_subject(&filter.names)
            && (!self.request.target().is_namespace() || names_subject(&filter.namespaces))
            && match self.request.hides_old_object() && self.request.is_deletion() {
                // The labels are unknown: assume that they match, and neither exclude nor exempt.
                true => {
                    role == FilterRole::Match
                        || filter.annotations.is_empty() && filter.selector.is_none()
                }
                false => {
                    (filter.annotations.is_empty() || has_pairs(annotations(), &filter.annotations))
                        && (filter.selector.as_ref()).is_none_or(|it| it.matches(subject()))
                }
            }
    }

    fn namespace(&self, filter: &Filter, role: FilterRole) -> Result<bool, String> {
        Ok(match &filter.namespace_selector {
            None => true,
            Some(selector) if self.request.target().is_namespace() => {
                role == FilterRole::Exception && selector.matches(self.request.subject())
            }
            Some(selector) => selector.matches(self.facts.namespace(self.request)?),
        })
    }

    fn identity(&self, filter: &Filter, role: FilterRole) -> Result<bool, String> {
        let user = match (filter.names_identity(), self.requester, self.request.user()) {
            (false, ..) => return Ok(true),
            (_, Requester::Unlisted, _) => return Ok(false),
            (_, _, None) => return Ok(role == FilterRole::Match),
            (_, _, Some(user)) => user,
        };
        let subjects = &filter.subjects;
        if !subjects.is_empty() && !subjects.iter().any(|it| is_subject(it, user)) {
            return Ok(false);
        }
        if filter.roles.is_empty() && filter.cluster_roles.is_empty() {
            return Ok(true);
        }
        let held = self.facts.roles(self.request)?;
        let holds_one = |wanted: &[String], held: &[String]| {
            wanted.is_empty() || wanted.iter().any(|r| held.contains(r))
        };
        Ok(holds_one(&filter.roles, &held.roles)
            && holds_one(&filter.cluster_roles, &held.cluster_roles))
    }
}

fn is_subject(subject: &Subject, user: &UserInfo) -> bool {
    match subject {
        Subject::User(name) => name.matches(&user.username),
        Subject::Group(name) => user.groups.iter().any(|group| name.matches(group)),
    }
}
