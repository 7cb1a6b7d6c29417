//! Works out what a new leader would write, without writing it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::super::writer::Writer;
use super::evaluation::Evaluator;
use super::feed::{Purpose, Source};
use super::firing::Context;
use super::following::generated_resources;
use super::index::{Entry, Index};
use super::lifecycle::{Attempt, Event};
use super::ownership::Signer;
use super::progress::Progress;
use super::reconciler::Memory;
use super::removal::doomed;
use super::removal::is_broken;
use super::rules::{Resource, TriggeredRule};
use super::triggers::missed;
use crate::cluster::Cluster;
use crate::cluster::api::ApiError;
use crate::engine::Exclusions;
use crate::k8s::reference::{ObjectReference, is_terminating};
use crate::policy::PolicySet;

/// `writer` is a dry run, and gathers the writes. Returns what went wrong.
pub(crate) async fn plan(
    cluster: &Arc<Cluster>,
    set: &PolicySet,
    exclusions: &Exclusions,
    namespace: &str,
    writer: &Writer,
) -> Vec<String> {
    let mut errors = Vec::new();
    if let Err(error) = Box::pin(run(
        cluster,
        set,
        exclusions,
        namespace,
        writer,
        &mut errors,
    ))
    .await
    {
        errors.push(error.to_string());
    }
    errors
}

async fn run(
    cluster: &Cluster,
    set: &PolicySet,
    exclusions: &Exclusions,
    namespace: &str,
    writer: &Writer,
    errors: &mut Vec<String>,
) -> Result<(), ApiError> {
    let (api, rules) = (&cluster.api, TriggeredRule::all(set));
    let (catalog, signer) = (
        cluster.catalog.get().await?,
        Signer::load(api, namespace, true).await?,
    );
    let context = Context {
        evaluator: Evaluator {
            cluster,
            catalog: &catalog,
            set,
            rights: None,
            signer: &signer,
            exclusions,
        },
        rules: &rules,
        writer,
        outcomes: None,
        memory: &Memory::default(),
    };
    // Whoever may not read it sees the plan for rules that are new.
    let mut progress = Progress::load(api, namespace, 0)
        .await
        .unwrap_or_default()
        .rules;
    progress.retain(|id, _| {
        id.parts()
            .is_some_and(|(policy, _)| is_broken(set, &policy) == Some(false))
    });
    let source = |purpose, resource: &Resource| Source {
        api: api.clone(),
        purpose,
        resource: resource.clone(),
        since: 0,
        needs_deletions: false,
    };

    let mut index = Index::default();
    let mut generated = BTreeSet::from_iter(
        rules
            .values()
            .flat_map(|rule| generated_resources(rule, &catalog)),
    );
    generated.extend(
        progress
            .values()
            .flat_map(|it| &it.generates)
            .filter_map(|it| it.preferred(&catalog)),
    );
    for source in generated.iter().map(|it| source(Purpose::Downstreams, it)) {
        let entry = |object| {
            let object = source.typed(object);
            Some(Entry::new(&object, signer.origin(&object)?, false))
        };
        match api.list(source.path(), entry).await {
            Ok(entries) => entries
                .into_iter()
                .flatten()
                .for_each(|it| index.insert(it)),
            Err(error) => errors.push(error.to_string()),
        }
    }

    let mut by_resource: BTreeMap<Resource, Vec<&TriggeredRule>> = BTreeMap::new();
    for rule in rules.values() {
        for resource in rule.trigger_resources(&catalog, exclusions) {
            by_resource.entry(resource).or_default().push(rule);
        }
    }
    let mut visit = async |rule: &TriggeredRule,
                           resource: &Resource,
                           trigger: &ObjectReference,
                           object: Option<&serde_json::Value>,
                           mut attempt: Attempt,
                           index: &mut Index| {
        let done = context
            .visit(rule, (resource, trigger), object, &mut attempt, index)
            .await;
        errors.extend(
            done.error
                .map(|it| format!("{}, for {} {}: {it}", rule.id, trigger.kind, trigger.path())),
        );
        done.is_complete
    };
    for (resource, rules) in &by_resource {
        let source = source(Purpose::Pass, resource);
        let mut pages = api.pages(source.path());
        while let Some(page) = pages.next().await? {
            for object in page
                .into_iter()
                .map(|it| source.typed(it))
                .filter(|it| !is_terminating(it))
            {
                let trigger = ObjectReference::to(&object);
                for rule in rules {
                    let known = progress.get(&rule.id);
                    let seen = known.and_then(|it| it.seen.get(&resource.title()));
                    if let Some(attempt) = seen.and_then(|seen| missed(&context, *seen, &object))
                        && visit(rule, resource, &trigger, Some(&object), attempt, &mut index).await
                    {
                        continue;
                    }
                    let attempt = Attempt {
                        event: Event::Pass { restores: false },
                        ..Attempt::default()
                    };
                    visit(rule, resource, &trigger, Some(&object), attempt, &mut index).await;
                }
            }
        }
    }
    let unreached = index
        .all()
        .filter(|it| !it.is_settled)
        .filter_map(|it| it.origin.record());
    for record in Vec::from_iter(unreached.cloned()) {
        if let Some(rule) = rules.get(&record.rule)
            && let Ok(resource) = context.resource_of(&record.trigger).await
            && let Ok(None) = context.read_trigger(&record.trigger).await
        {
            visit(
                rule,
                &resource,
                &record.trigger,
                None,
                Attempt::default(),
                &mut index,
            )
            .await;
        }
    }
    for (id, removed) in progress.iter().filter(|(id, _)| !rules.contains_key(id)) {
        let entries = Vec::from_iter(doomed(&index, id, removed).cloned());
        errors.extend(context.remove(id, &entries, &mut index).await);
    }
    Ok(())
}
