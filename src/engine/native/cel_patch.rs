//! The mutations of a MutatingPolicy, as JSONPatch operations.
//!
//! Each expression gives plain maps here, as it does in the engine, and operations are made of
//! those. Where it raises an error, the API server leaves the patch out.

use super::Untranslatable;
use super::cel::CelTranslator;
use super::code::{Code, call, code};
use super::inputs::Host;
use super::logic::{FALSE, TRUE, Test};
use super::mutating::NativeMutation;
use super::reads::ReadSet;
use super::rerun::{self, Places};
use super::rule::{RuleTranslator, operations};
use super::value::{ANY, LIST, MAP, NULL, Value};
use super::writes::{MutateRule, WriteStep};
use crate::k8s::attributes::Operation;
use crate::k8s::pointer::escape;
use crate::policy::{CelMutation, PatchType};

pub(super) fn translate(
    mutation: &CelMutation,
    mutator: &MutateRule,
    host: &Host,
) -> Result<NativeMutation, Untranslatable> {
    let rule = mutator.selected.rule;
    if !mutation.annotations.is_empty() || operations(rule).contains(&Operation::Connect) {
        return Err("it has `auditAnnotations`, or runs on a CONNECT".into());
    }
    let reads = ReadSet::default();
    let translator = RuleTranslator::new(mutator.selected, &reads, host)?;
    if let Some(gap) = translator.exceptions().into_iter().find_map(|it| it.gap) {
        return Err(format!("it could not be applied {gap}").into());
    }
    let applies = translator.applies()? & !translator.is_excepted();
    if mutation.patches.len() > 1 && mutator.touches(&reads.all()) {
        return Err("one of its mutations may change whether the next applies".into());
    }
    let mut cel = CelTranslator::new(&mutation.program, &translator.scope);
    let conditions = cel.all_hold(&mutation.program)?;
    let terms = (mutation.patches.iter()).map(|(_, patch)| cel.expression(patch)?.plain());
    let terms = terms.collect::<Result<Vec<_>, _>>()?;
    let places = rerun::check(mutation, rule)?;
    let runs = applies.clone() & conditions.holds.clone();
    let (mut changes, mut patches) = (FALSE, Vec::new());
    for (((kind, _), term), places) in mutation.patches.iter().zip(terms).zip(&*places) {
        let writer = PatchWriter {
            object: Value::typed(&"object", MAP),
            template: &rule.pod_template,
            places,
        };
        let given = term.in_order();
        let (bare, is_unknown) = given.split();
        let (operations, own) = match kind {
            PatchType::Json => writer.json_patch(&bare),
            PatchType::ApplyConfiguration => writer.configuration(&bare),
        };
        changes = changes | term.errs | own.unknown_if(is_unknown.clone());
        let is_sure = (runs.clone() & !is_unknown).surely();
        patches.push(is_sure.pick(operations, code!("[]")));
    }
    Ok(NativeMutation {
        changes: applies & (conditions.errs | conditions.holds & changes),
        patches,
        reads: reads.all(),
    })
}

/// Each of its methods gives the operations, and where they may change the object.
struct PatchWriter<'a> {
    object: Value,
    template: &'a [String],
    places: &'a Places,
}

impl PatchWriter<'_> {
    fn json_patch(&self, list: &Code) -> (Code, Test) {
        let given = Code::fresh();
        let path = match self.template {
            [] => code!("{given}.path"),
            keys => code!("{} + {given}.path", pointer(keys)),
        };
        let value = code!("{given}.?value.orValue(dyn(null))");
        let is_idle = self.places.values.iter().filter_map(|place| {
            let keys = keys(place)?;
            let current = follow(&self.object, &keys);
            Some(path.is("==", pointer(&keys)) & !current.is(NULL) & current.code.is("==", &value))
        });
        let is_dropped = Test::any(self.places.unknown.iter().filter_map(|(kind, place)| {
            let is_of_kind = code!("request.kind.kind").is("==", Code::string(kind));
            Some(is_of_kind & path.is("==", pointer(&keys(place)?)))
        }));
        let is_idle = code!("{given}.op").is("!=", "'remove'") & Test::any(is_idle);
        let operation = code!("JSONPatch{{op: {given}.op, path: {path}, value: {value}}}");
        (
            code!("{list}.map({given}, {}, {operation})", !is_dropped.clone()),
            list.exists(&given, !is_dropped & !is_idle),
        )
    }

    fn configuration(&self, configuration: &Code) -> (Code, Test) {
        let given = Value::new(Code::fresh(), MAP);
        let Places { maps, values, .. } = self.places;
        let (mut lists, mut changes) = (Vec::new(), FALSE);
        // In this order a map comes before all that is in it.
        for place in maps.iter().chain(values) {
            let (operations, own) = self.place(&given, place, maps.contains(place));
            lists.push(operations);
            changes = changes | own;
        }
        let lists = Code::join(lists.into_iter().chain([code!("[]")]), " + ");
        (
            code!("[{configuration}].map({}, {lists})[0]", given.code),
            configuration.named(&given.code, changes),
        )
    }

    fn place(&self, given: &Value, place: &[WriteStep], is_map: bool) -> (Code, Test) {
        let mut parts = place
            .split(|step| *step == WriteStep::Each)
            .filter_map(keys);
        let outer = parts.next().unwrap_or_default();
        let inside = outer.get(self.template.len()..).unwrap_or_default();
        let wanted = (inside.iter()).fold(given.clone(), |map, key| map.field(key));
        let current = follow(&self.object, &outer);
        let Some(inner) = parts.next() else {
            let (test, add) = set(&pointer(&outer), &wanted, &current, is_map);
            return (test.surely().pick(code!("[{add}]"), code!("[]")), test);
        };
        let (entry, other) = (Value::new(Code::fresh(), MAP), Code::fresh());
        let (list, name) = (&current.code, &entry.code);
        let position = code!("{list}.map({other}, {other}.name).indexOf({name}.name)");
        let (test, add) = set(
            &code!(
                "{} + '/' + string({position}) + {}",
                pointer(&outer),
                pointer(&inner)
            ),
            &(inner.iter()).fold(entry.clone(), |map, key| map.field(key)),
            &follow(&Value::new(code!("{list}[{position}]"), MAP), &inner),
            is_map,
        );
        let entries = wanted.is(LIST).pick(wanted.code.clone(), code!("dyn([])"));
        (
            code!("{entries}.map({name}, {}, {add})", test.surely()),
            entries.exists_if_short(name, test),
        )
    }
}

/// Where a place must be set, and the operation that does so.
fn set(path: &Code, wanted: &Value, current: &Value, is_map: bool) -> (Test, Code) {
    let is_given = (wanted.optional.as_ref()).map_or(TRUE, |it| call!("{it}.hasValue()"));
    let add = |value: &Code| code!("JSONPatch{{op: 'add', path: {path}, value: {value}}}");
    if is_map {
        let test = !current.is(MAP) & TRUE.unknown_if(!current.is(NULL));
        return (is_given & test, add(&code!("{{}}")));
    }
    let test = wanted.bind(|wanted| {
        current.bind(|current| {
            let is_merged = wanted.is(MAP | NULL)
                | current.is(MAP | LIST)
                | wanted.is(LIST) & !current.is(NULL);
            wanted.code.is("!=", &current.code) & TRUE.unknown_if(is_merged)
        })
    });
    (is_given & test, add(&wanted.code))
}

/// `None` for a place in a list.
fn keys(place: &[WriteStep]) -> Option<Vec<String>> {
    let key = |step: &WriteStep| match step {
        WriteStep::Key(key) => Some(key.clone()),
        WriteStep::Each => None,
    };
    place.iter().map(key).collect()
}

fn follow(map: &Value, keys: &[String]) -> Value {
    let found = keys.iter().fold(map.clone(), |map, key| map.select(key));
    Value::new(found.code, ANY)
}

fn pointer(keys: &[String]) -> Code {
    Code::string(&String::from_iter(
        keys.iter().map(|key| format!("/{}", escape(key))),
    ))
}
