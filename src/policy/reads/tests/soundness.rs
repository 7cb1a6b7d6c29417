//! Judges objects and their twins. `KUBEGATE_CORPUS` names a folder of further policies,
//! each of which is tried on the resources near it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::super::KindFamily;
use super::objects::{Maker, seeds, split};
use super::{Reads, leaves, parse, set, target};
use crate::engine::{self, LookupError, Lookups, Request, RequestParts, Roles, ServiceCall};
use crate::k8s::attributes::{Gvk, Operation, Target, UserInfo};
use crate::policy::{self, Options, PolicyKind, PolicySet, Selection};

/// Each answer repeats its question, so that what went into a lookup shows in the result.
#[derive(Default)]
struct Echo {
    was_asked: Cell<bool>,
}

impl Lookups for Echo {
    fn namespace(&self, _: &str) -> Result<Arc<Value>, LookupError> {
        Ok(json!({"metadata": {"labels": {"app": "web"}}}).into())
    }

    fn config_map(&self, namespace: &str, name: &str) -> Result<Arc<Value>, LookupError> {
        Ok(json!({"data": {"asked": [namespace, name], "allowed": "good.io/*", "query": "request.object.spec.priority"}}).into())
    }

    fn api_call(&self, path: &str, body: Option<&Value>) -> Result<Value, LookupError> {
        self.was_asked.set(true);
        if path.contains("absent") {
            return Err(LookupError::NotFound(path.to_owned()));
        }
        let asked = json!([path, body]);
        Ok(json!({"asked": asked, "status": {"reason": asked.to_string()}}))
    }

    fn service_call(&self, call: &ServiceCall) -> Result<Value, LookupError> {
        self.was_asked.set(true);
        Ok(json!([call.url, call.ca_bundle, call.headers, call.body]))
    }

    fn roles(&self, _: &UserInfo, _: &str) -> Result<Roles, LookupError> {
        self.was_asked.set(true);
        Ok(Roles::default())
    }
}

/// A selection, and the footprint that it is held to.
struct Claim<'s> {
    selection: &'s Selection<'s>,
    target: &'s Target,
    reads: Vec<&'s Reads>,
    looks_up: bool,
}

impl<'s> Claim<'s> {
    fn of(selection: &'s Selection<'s>, target: &'s Target) -> Self {
        Self {
            selection,
            target,
            reads: selection.footprints().map(|it| &it.object).collect(),
            looks_up: selection.footprints().any(|it| it.looks_up),
        }
    }

    /// The results, and what the footprint takes in of the mutated object.
    fn judge(&self, object: &Value, old_object: &Value) -> Result<String, String> {
        let Target {
            group,
            version,
            kind,
            ..
        } = self.target.clone();
        let mut request = Request::new(RequestParts {
            uid: "1".into(),
            target: self.target.clone(),
            name: object["metadata"]["name"]
                .as_str()
                .unwrap_or_default()
                .into(),
            object_kind: Gvk {
                group,
                version,
                kind,
            },
            user: Some(UserInfo::default()),
            object: object.clone(),
            old_object: old_object.clone(),
            options: Value::Null,
            dry_run: false,
        });
        let lookups = Echo::default();
        let mut results = engine::mutate(self.selection, &mut request, &lookups);
        results.extend(engine::validate(self.selection, &request, &lookups));
        if lookups.was_asked.get() && !self.looks_up {
            return Err("a lookup was made".to_owned());
        }
        let mut seen = Value::Null;
        if self.selection.mutates() {
            let (after, rest) = split(request.object(), &self.reads);
            if rest != split(object, &self.reads).1 {
                return Err(format!(
                    "{object}\nwas changed outside, to\n{}",
                    request.object()
                ));
            }
            seen = after;
        }
        let lines = results.iter().map(|it| {
            let told = (&it.rule, it.status, &it.message, it.blocks);
            format!(
                "{told:?} {:?}\n",
                (&it.exceptions, &it.properties, it.saw_credential)
            )
        });
        Ok(lines.chain([seen.to_string()]).collect())
    }

    fn try_on(&self, seed: &Value, rounds: usize, rng: &mut Rng) -> Result<(), String> {
        let mut maker = Maker {
            rng: rng.fork(),
            may_nest_lists: KindFamily::of(self.target).may_nest_lists(),
        };
        for round in 0..rounds {
            let object = if round == 0 {
                seed.clone()
            } else {
                maker.variant(seed)
            };
            let donor = maker.variant(seed);
            let twin = maker.twin(&object, &self.reads, &donor);
            let old = match self.target.operation {
                Operation::Update => &donor,
                _ => &Value::Null,
            };
            let judge = || self.judge(&object, old);
            let (ours, theirs) = (judge()?, self.judge(&twin, old)?);
            // A rule that tells the time or draws a random value disagrees with itself.
            if ours != theirs && ours == judge()? {
                let reads: Vec<_> = self.reads.iter().map(|reads| leaves(reads)).collect();
                return Err(format!("{reads:?}\n{object}\n{ours}\n{twin}\n{theirs}"));
            }
        }
        Ok(())
    }
}

/// Tries each rule alone, and then all together. Gives the number of pairs that were compared.
fn try_set(
    set: &PolicySet,
    seeds: &[&Value],
    rounds: usize,
    rng: &mut Rng,
) -> Result<usize, String> {
    let mut pairs = 0;
    for seed in seeds {
        for (operation, rounds) in [(Operation::Create, rounds), (Operation::Update, rounds / 4)] {
            let target = target(seed, operation);
            let all = set.select(&target);
            let alone = all
                .rules()
                .iter()
                .map(|own| all.clone().only(|it| std::ptr::eq(it.rule, own.rule)));
            for selection in alone.chain((all.rules().len() > 1).then(|| all.clone())) {
                Claim::of(&selection, &target).try_on(seed, rounds, rng)?;
                pairs += rounds;
            }
        }
    }
    Ok(pairs)
}

fn try_cases(cases: &str) {
    let (seeds, mut rng) = (seeds(), Rng::with_seed(8));
    for case in parse(cases).as_array().unwrap() {
        match try_set(&set(case), &Vec::from_iter(&seeds), 24, &mut rng) {
            Ok(pairs) => assert!(pairs > 0, "{case} is never selected"),
            Err(difference) => panic!("{case}\n{difference}"),
        }
    }
}

#[test]
fn validation_depends_only_on_the_footprint() {
    try_cases(include_str!("validation.yaml"));
}

#[test]
fn mutation_depends_only_on_the_footprint() {
    try_cases(include_str!("mutation.yaml"));
}

#[test]
fn cel_depends_only_on_the_footprint() {
    try_cases(include_str!("cel.yaml"));
}

#[test]
fn jmespath_depends_only_on_the_footprint() {
    let expressions = parse(include_str!("jmespath.yaml"));
    let case = |expression: &Value| {
        let message = format!("{{{{ {} }}}}", expression.as_str().unwrap());
        json!({"validate": {"message": message, "deny": {}}})
    };
    try_cases(&Value::from_iter(expressions.as_array().unwrap().iter().map(case)).to_string());
}

#[test]
fn later_rules_see_the_same_in_what_earlier_ones_wrote() {
    let (seeds, mut rng) = (seeds(), Rng::with_seed(8));
    let files = [
        include_str!("mutation.yaml"),
        include_str!("validation.yaml"),
    ]
    .map(parse);
    for _ in 0..40 {
        let named = |(index, file): (usize, usize)| {
            let single = files[file]
                .as_array()
                .unwrap()
                .iter()
                .filter(|case| case.is_object());
            let mut document = super::document(rng.choice(Vec::from_iter(single)).unwrap());
            document["metadata"]["name"] = format!("p{index}").into();
            document
        };
        let documents: Value = [0, 0, 0, 1].into_iter().enumerate().map(named).collect();
        let (set, target) = (set(&documents), target(&seeds[0], Operation::Create));
        let tried = Claim::of(&set.select(&target), &target).try_on(&seeds[0], 24, &mut rng);
        tried.unwrap_or_else(|difference| panic!("{documents}\n{difference}"));
    }
}

/// Each way to drop one place from `reads`, or to read one less than whole.
fn weakened(reads: &Reads) -> Vec<Reads> {
    let mut all = Vec::from_iter(reads.is_whole.then(Reads::default));
    let choices = |child| weakened(child).into_iter().map(Some).chain([None]);
    for (index, (name, child)) in reads.fields.iter().enumerate() {
        for choice in choices(child) {
            let mut fields = reads.fields.to_vec();
            fields.splice(index..=index, choice.map(|child| (name.clone(), child)));
            all.push(Reads {
                fields: fields.into(),
                ..reads.clone()
            });
        }
    }
    for choice in reads.each().into_iter().flat_map(choices) {
        all.push(Reads {
            each: choice.map(Box::new),
            ..reads.clone()
        });
    }
    all
}

#[test]
fn any_dropped_read_is_noticed() {
    let rules = [
        "validate: {pattern: {spec: {containers: [{image: '*', X(ports): ''}]}}}",
        "validate: {deny: {}, message: '{{ request.object.spec.containers[].ports }}'}",
        "validations: [{expression: 'object.spec.volumes.all(v, !has(v.hostPath))'}]",
    ];
    let pod = &seeds()[0];
    for rule in rules {
        let (set, target) = (set(&parse(rule)), target(pod, Operation::Create));
        let selection = set.select(&target);
        let weaker = weakened(&selection.footprints().next().unwrap().object);
        assert!(weaker.len() > 3, "{rule}");
        for reads in &weaker {
            let claim = Claim {
                reads: vec![reads],
                ..Claim::of(&selection, &target)
            };
            let tried = claim.try_on(pod, 200, &mut Rng::with_seed(8));
            assert!(tried.is_err(), "{rule} with {:?}", leaves(reads));
        }
    }
}

#[test]
fn policies_in_a_folder_depend_only_on_their_footprints() {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples");
    let folder = std::env::var_os("KUBEGATE_CORPUS").map_or(examples, PathBuf::from);
    let (mut documents, mut resources) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for entry in walkdir::WalkDir::new(folder).sort_by_file_name() {
        let file = entry.unwrap().into_path();
        let is_yaml = file
            .extension()
            .is_some_and(|it| it == "yaml" || it == "yml");
        let read = is_yaml.then(|| crate::k8s::documents::read_whole(&file).ok());
        let folder = file.parent().unwrap();
        for value in read.into_iter().flatten().flatten().map(|it| it.value) {
            if PolicyKind::of(&value).is_some() {
                let compiled = policy::compile(&value, &Options::default());
                documents
                    .entry(folder.to_owned())
                    .or_default()
                    .push(compiled);
            } else if value["metadata"].is_object() && value["kind"] != "Test" {
                resources.push((folder.to_owned(), value));
            }
        }
    }
    let (seeds, mut rng) = (seeds(), Rng::with_seed(8));
    let (mut pairs, mut differences) = (0, Vec::new());
    for (folder, documents) in documents {
        let set = PolicySet::new(documents);
        let is_selected = |it: &&Value| !set.select(&target(it, Operation::Create)).is_empty();
        let under = |folder: &Path| {
            let near = resources.iter().filter(|(own, _)| own.starts_with(folder));
            let found: Vec<_> = near.map(|(_, value)| value).filter(is_selected).collect();
            (!found.is_empty()).then_some(found)
        };
        let near = folder.ancestors().take(2).find_map(under);
        let mut near = rng.choose_multiple(near.into_iter().flatten(), 8);
        near.extend(seeds.iter().take(3));
        match try_set(&set, &near, 8, &mut rng) {
            Ok(compared) => pairs += compared,
            Err(difference) => differences.push(format!("{}\n{difference}", folder.display())),
        }
    }
    println!("{pairs} pairs were compared");
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    assert!(pairs > 0);
}
