//! Moves one rule from a Pod into a controller's Pod template.

use serde_json::{Value, json};

use super::{ControllerGroup, TEMPLATE, is_pod, kinds_of};
use crate::expr::assertion::{Key, Term};
use crate::expr::{cel, jmespath, template};
use crate::k8s::json::nested;
use crate::k8s::pointer::text;
use crate::policy::cel::move_expressions;
use crate::policy::json_patch::Masked;
use crate::policy::variables::{has_variable, is_one_variable, map_strings};

type Rewrite = fn(&str, &[&str], &[&str]) -> String;

/// Fields that are always maps, so that a variable in a path beneath one cannot be a list index.
const MAPS: [&str; 5] = [
    "labels",
    "annotations",
    "nodeSelector",
    "limits",
    "requests",
];

/// The copy of `rule` for `group`, or why there can be none.
pub(super) fn for_group(
    rule: &Value,
    name: String,
    group: &ControllerGroup,
) -> Result<Value, String> {
    let template: Vec<&str> = group.template.iter().map(String::as_str).collect();
    let mut copy = map_strings(rule, &|text| {
        redirect(text, &template, template::rewrite_root)
    });
    redirect_queries(&mut copy, &template);
    for pointer in ["/celPreconditions", "/validate/cel"] {
        if let Some(part) = copy.pointer_mut(pointer) {
            move_expressions(part, &|source| {
                cel::move_into_template(source, &template, None)
            });
        }
    }
    for block in ["match", "exclude"] {
        if let Some(block) = copy.get_mut(block) {
            retarget(block, group);
        }
    }
    if let Some(validate) = copy.get_mut("validate") {
        nest(validate.get_mut("pattern"), &template);
        items(validate, "anyPattern").for_each(|pattern| nest(Some(pattern), &template));
        if let Some(Value::Object(tree)) = validate.get_mut("assert") {
            let branches = std::mem::take(tree).into_iter();
            *tree = branches.map(|it| move_branch(it, &template)).collect();
        }
    }
    if let Some(mutate) = copy.get_mut("mutate") {
        move_patches(mutate, &template)?;
    }
    if let Some(fields) = copy.as_object_mut() {
        fields.insert("name".to_owned(), name.into());
        fields.remove("imageExtractors");
    }
    Ok(copy)
}

fn items<'v>(parent: &'v mut Value, key: &str) -> impl Iterator<Item = &'v mut Value> + use<'v> {
    let list = parent.get_mut(key).and_then(Value::as_array_mut);
    list.into_iter().flatten()
}

fn redirect(source: &str, template: &[&str], rewrite: Rewrite) -> String {
    let mut text = source.to_owned();
    // The template is itself under `spec`, so that is moved before anything is moved into it.
    for part in ["spec", "metadata"] {
        for object in ["object", "oldObject"] {
            let moved = [&["request", object], template, &[part]].concat();
            text = rewrite(&text, &["request", object, part], &moved);
        }
    }
    text
}

/// Redirects the expressions that stand without braces, in a rule, its body or a `foreach` entry.
fn redirect_queries(holder: &mut Value, template: &[&str]) {
    let redirect_at = |query: Option<&mut Value>| {
        if let Some(Value::String(query)) = query {
            *query = redirect_outside_braces(query, template);
        }
    };
    redirect_at(holder.get_mut("list"));
    for entry in items(holder, "context") {
        redirect_at(entry.pointer_mut("/variable/jmesPath"));
    }
    for body in ["validate", "mutate"] {
        if let Some(body) = holder.get_mut(body) {
            redirect_queries(body, template);
        }
    }
    items(holder, "foreach").for_each(|entry| redirect_queries(entry, template));
}

/// What is inside braces has been redirected with the rule's other strings.
fn redirect_outside_braces(query: &str, template: &[&str]) -> String {
    let masked = Masked::new(query);
    masked.unmask(&redirect(&masked.text, template, jmespath::rewrite_root))
}

fn retarget(block: &mut Value, group: &ControllerGroup) {
    let set_kinds = |filter: &mut Value, always: bool| {
        let resources = filter.get_mut("resources");
        let resources = resources.filter(|resources| always || kinds_of(resources).any(is_pod));
        if let Some(Value::Object(resources)) = resources {
            resources.insert("kinds".to_owned(), json!(group.selectors));
        }
    };
    set_kinds(block, false);
    for list in ["any", "all"] {
        // Kyverno aims every filter of a CronJob copy at CronJob, even one that named no Pod.
        items(block, list).for_each(|filter| set_kinds(filter, group.template != TEMPLATE));
    }
}

fn nest(fragment: Option<&mut Value>, template: &[&str]) {
    if let Some(fragment) = fragment.filter(|fragment| !fragment.is_null()) {
        *fragment = nested(fragment.take(), template);
    }
}

/// Makes `object` and `oldObject` stand for their templates at the top of an assertion tree.
fn move_branch((written, mut tree): (String, Value), template: &[&str]) -> (String, Value) {
    const OBJECTS: [&str; 2] = ["object", "oldObject"];
    let key = Key::parse(&written);
    let source = match key.term {
        _ if OBJECTS.contains(&written.as_str()) && !tree.is_null() => {
            nest(Some(&mut tree), template);
            return (written, tree);
        }
        Term::Text(name) if !OBJECTS.contains(&name) => return (written, tree),
        Term::Text(source) | Term::Expression(source) => source,
    };
    let moved = OBJECTS.iter().fold(source.to_owned(), |source, object| {
        jmespath::rewrite_root(&source, &[object], &[&[*object], template].concat())
    });
    let term = Term::Expression(&moved);
    (Key { term, ..key }.to_string(), tree)
}

fn move_patches(holder: &mut Value, template: &[&str]) -> Result<(), String> {
    nest(holder.get_mut("patchStrategicMerge"), template);
    if let Some(Value::String(patch)) = holder.get_mut("patchesJson6902")
        && !patch.is_empty()
    {
        *patch = move_json_patch(patch, template)?;
    }
    items(holder, "foreach").try_for_each(|entry| move_patches(entry, template))
}

/// The patch with its paths moved, with one operation a line.
fn move_json_patch(source: &str, template: &[&str]) -> Result<String, String> {
    if is_one_variable(source) {
        return Err("its JSON patch is computed, so its paths are not known".to_owned());
    }
    let masked = Masked::new(source);
    let Ok(Value::Array(mut operations)) = masked.parse() else {
        return Err("its JSON patch cannot be read".to_owned());
    };
    for operation in &mut operations {
        let op = text(operation, "/op").to_owned();
        for key in ["path", "from"] {
            let Some(pointer) = operation.get_mut(key) else {
                continue;
            };
            let text = pointer.as_str().unwrap_or_default();
            let keeps_length = op == "replace" || op == "test" || op == "copy" && key == "from";
            check_movable(text, keeps_length, &masked)?;
            *pointer = format!("/{}{text}", template.join("/")).into();
        }
    }
    Ok(masked.to_source(&operations))
}

/// Whether a JSON pointer into a Pod leads to a part that a Pod template has too.
pub(crate) fn is_in_pod_template(pointer: &str) -> bool {
    matches!(pointer.split('/').nth(1), Some("spec" | "metadata"))
}

/// A patch that changes a list's length would do so twice: in the template, then in the Pod.
fn check_movable(pointer: &str, keeps_length: bool, masked: &Masked) -> Result<(), String> {
    let written = masked.unmask(pointer);
    if !pointer.starts_with('/') || !is_in_pod_template(pointer) {
        return Err(format!(
            "the path `{written}` is not under /spec or /metadata"
        ));
    }
    let mut segments = pointer.rsplit('/');
    let [last, parent] = [segments.next(), segments.next()].map(Option::unwrap_or_default);
    let may_be_index =
        last == "-" || last.parse::<i64>().is_ok() || has_variable(&masked.unmask(last));
    let appends_a_parent = pointer.contains("/-/");
    if !keeps_length && (appends_a_parent || may_be_index && !MAPS.contains(&parent)) {
        return Err(format!(
            "its JSON patch inserts into or removes from a list at `{written}`, which would happen twice"
        ));
    }
    Ok(())
}
