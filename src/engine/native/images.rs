//! The variable `images`.
//!
//! CEL cannot build a map with computed keys. So the variable has no value here. Instead, each way
//! to step through one of its groups is translated as a whole, from the list of containers.

use super::code::{Code, call, code};
use super::logic::{TRUE, Test};
use super::pod::{any_container_list, container_list};
use super::reads::Extent;
use super::scope::{Evaluated, Scope, Translated};
use super::text::Str;
use super::value::{ANY, INT, LIST, MAP, NULL, STRING, Value};
use crate::expr::jmespath::{Node, Projection};
use crate::k8s::image::DEFAULT_REGISTRY;
use crate::k8s::pod_controllers::CONTAINER_LISTS;

// The grammar of `Image::parse` as regexes, for the API server.
pub(super) const NAMES_REGISTRY: &str = "^(localhost|[^/@]*[.:A-Z][^/@]*)/";
/// Of a reference that names its registry, unless it is [`TOO_LONG`].
pub(super) const VALID: &str = concat!(
    r"^([[:alnum:]]+(([.]|-+)[[:alnum:]]+)*|\[[0-9a-fA-F:]+\])(:[0-9]+)?",
    "/[a-z0-9]+(([._/]|__|-+)[a-z0-9]+)*",
    "(:[[:word:]][[:word:].-]{0,127})?",
    "(@sha(256:[0-9a-f]{64}|384:[0-9a-f]{96}|512:[0-9a-f]{128}))?$",
);
pub(super) const TOO_LONG: &str = "/[^:@]{256}";

const FIELDS: [&str; 8] = [
    "registry",
    "path",
    "name",
    "tag",
    "digest",
    "reference",
    "referenceWithTag",
    "jsonPointer",
];
/// In one list. Each costs a long regex, and a search for its name among the others.
pub(super) const MAX_CONTAINERS: usize = 100;

/// What is taken of each image of a group.
#[derive(Clone, Copy)]
enum Take<'n> {
    Whole,
    Field(&'n str),
    Key,
}

/// An expression on `images`.
enum Access<'n> {
    /// `images.containers.*.name`, and whether its order matters.
    Each(&'n str, Take<'n>, bool),
    /// `values(images.containers)` and `keys`, which refuse a missing group.
    Call(&'n str, Take<'n>),
    /// `length(images.containers)`.
    Length(&'n str),
    /// `images.[containers, initContainers][].*.name`.
    EachOfGroups(Vec<&'n str>, Take<'n>),
    /// `images.containers.app.name`.
    One(&'n str, Str, Take<'n>),
}

impl<'n> Access<'n> {
    fn of(node: &'n Node, slots: &[Value]) -> Option<Self> {
        match node {
            Node::Values(inner) => Some(Self::Each(group(inner)?, Take::Whole, false)),
            Node::Project(projection) => match groups(&projection.list) {
                Some(names) if projection.filter.is_none() => {
                    let Node::Project(inner) = &projection.each else {
                        return None;
                    };
                    let (map, take) = over_values(inner)?;
                    matches!(map, Node::Current).then_some(Self::EachOfGroups(names, take))
                }
                _ => {
                    let (map, take) = over_values(projection)?;
                    Some(Self::Each(group(map)?, take, false))
                }
            },
            Node::Call(call) => match (call.function.name, group(call.arguments.first()?)?) {
                ("values", name) => Some(Self::Call(name, Take::Whole)),
                ("keys", name) => Some(Self::Call(name, Take::Key)),
                ("length", name) => Some(Self::Length(name)),
                _ => None,
            },
            Node::Chain(_) => {
                let (name, key, take) = match after_images(node)? {
                    [name, key] => (name, key, Take::Whole),
                    [name, key, Node::Field(field)] => (name, key, Take::Field(field)),
                    _ => return None,
                };
                let key = match key {
                    Node::Field(key) => key.as_str().into(),
                    Node::Follow(slot) => slots.get(*slot)?.text(),
                    _ => return None,
                };
                Some(Self::One(list_name(name)?, key, take))
            }
            _ => None,
        }
    }
}

fn after_images(node: &Node) -> Option<&[Node]> {
    match node {
        Node::Field(name) if name == "images" => Some(&[]),
        Node::Chain(steps) => match steps.as_slice() {
            [Node::Field(name), rest @ ..] if name == "images" => Some(rest),
            _ => None,
        },
        _ => None,
    }
}

fn list_name(node: &Node) -> Option<&str> {
    match node {
        Node::Field(name) if CONTAINER_LISTS.contains(&name.as_str()) => Some(name),
        _ => None,
    }
}

/// Of `images.containers`.
fn group(node: &Node) -> Option<&str> {
    match after_images(node)? {
        [name] => list_name(name),
        _ => None,
    }
}

/// Of `images.[containers, initContainers]` or `images.*`, flattened or not.
fn groups(node: &Node) -> Option<Vec<&str>> {
    match node {
        Node::Values(inner) => after_images(inner)?
            .is_empty()
            .then(|| CONTAINER_LISTS.into()),
        Node::Flatten(inner) => groups(inner),
        Node::Project(it) if it.filter.is_none() && matches!(it.each, Node::Current) => {
            groups(&it.list)
        }
        _ => match after_images(node)? {
            [Node::List(names)] => names.iter().map(list_name).collect(),
            _ => None,
        },
    }
}

/// Of `map.*` or `map.*.field`.
fn over_values(projection: &Projection) -> Option<(&Node, Take<'_>)> {
    match (&projection.list, &projection.filter, &projection.each) {
        (Node::Values(map), None, Node::Current) => Some((map, Take::Whole)),
        (Node::Values(map), None, Node::Field(name)) => Some((map, Take::Field(name))),
        _ => None,
    }
}

impl Scope<'_> {
    /// `None` unless `node`, on the variables, is one of the ways to read `images`.
    pub(super) fn images(&self, node: &Node, slots: &[Value]) -> Option<Translated> {
        Some(self.read_images(Access::of(node, slots)?))
    }

    /// The same for a list whose order matters.
    pub(super) fn images_in_order(&self, node: &Node) -> Option<Translated> {
        match Access::of(node, &[])? {
            Access::Each(name, take, _) => Some(self.read_images(Access::Each(name, take, true))),
            _ => None,
        }
    }

    /// Holds at least where `images` cannot be built, or not by the API server.
    pub(super) fn has_unusual_images(&self) -> Test {
        Images::new(self).are_invalid().possibly()
    }

    fn read_images(&self, access: Access) -> Translated {
        if self
            .rule
            .is_none_or(|rule| !rule.image_extractors.is_empty())
        {
            return Err("it reads `images` through `imageExtractors`".into());
        }
        let images = Images::new(self);
        let each = |name, take, is_ordered| images.each(&Code::string(name), take, is_ordered);
        let is_missing = |name| !images.has_group(&Code::string(name));
        let mut found: Evaluated = match access {
            Access::Each(name, take, is_ordered) => each(name, take, is_ordered).into(),
            Access::Call(name, take) => {
                Evaluated::from(each(name, take, false)).refused_if(is_missing(name))
            }
            Access::Length(name) => {
                let size = code!(
                    "size({})",
                    with_images(&images.containers(&Code::string(name)))
                );
                Evaluated::from(Value::typed(&size, INT)).refused_if(is_missing(name))
            }
            Access::EachOfGroups(names, take) => {
                let names = Value::literal(&names.into());
                let name = names.element();
                let has_any =
                    Code::list(CONTAINER_LISTS.map(Code::string)).any(|it| images.has_group(it));
                let lists = names.project(&name, &TRUE, &images.each(&name.code, take, false))?;
                lists.or_null_unless(&has_any).into()
            }
            Access::One(name, key, take) => {
                let value = images.one(&Code::string(name), &key, take);
                Evaluated::from(value.clone()).missing_if(value.is(NULL))
            }
        };
        for name in CONTAINER_LISTS {
            let list = images.spec.field(name);
            self.reads.note(&list, Extent::Presence);
            ["name", "image"]
                .iter()
                .for_each(|key| self.reads.content(&list.field(key)));
        }
        if let Some(is_read) = &self.loop_reads_images {
            is_read.set(true);
            return Ok(found);
        }
        found.value.code = found.value.code.unknown_if(images.are_odd());
        let fatal = images.are_invalid();
        found.errors = found.errors.map(|error| !fatal.clone() & error);
        Ok(found.fatal_if(fatal))
    }
}

struct Images<'a> {
    scope: &'a Scope<'a>,
    spec: Value,
}

impl<'a> Images<'a> {
    fn new(scope: &'a Scope<'a>) -> Self {
        let spec = scope
            .pod_in(&scope.images_object(), |_| None)
            .select("spec");
        Self { scope, spec }
    }

    fn any_list(&self, mut test: impl FnMut(&Value) -> Test) -> Test {
        (self.spec).bind(|spec| spec.is(MAP) & any_container_list(spec, |_, list| test(list)))
    }

    /// Whether there are very many containers, or some lack a name of their own.
    fn are_odd(&self) -> Test {
        self.any_list(is_odd)
    }

    /// Unknown where they are odd.
    fn are_invalid(&self) -> Test {
        self.any_list(|list| {
            let is_invalid = |it: &Code| has_image(it) & !is_valid(&image_of(it));
            list.code.any(is_invalid).unknown_if(is_odd(list))
        })
    }

    /// The list of that name, or an empty one.
    fn containers(&self, name: &Code) -> Code {
        let list = self.spec.then(|spec| {
            if !spec.may_be(MAP) {
                return Value::literal(&serde_json::json!([]));
            }
            let list = container_list(spec, name);
            let is_list = spec.is(MAP) & name.is("in", &spec.code) & list.is(LIST);
            Value::new(is_list.pick(list.code, code!("dyn([])")), LIST)
        });
        list.code
    }

    fn has_group(&self, name: &Code) -> Test {
        self.containers(name).any(has_image)
    }

    /// Null for a missing group. The engine orders a map by its keys.
    fn each(&self, name: &Code, take: Take, is_ordered: bool) -> Value {
        let mut list = Value::new(self.containers(name), LIST).then(|all| {
            let ordered = if is_ordered {
                by_name(&all.code)
            } else {
                all.code.clone()
            };
            let taken = self.taken(&with_images(&ordered), take, name, &all.code);
            Value::typed(&taken, LIST).or_null_unless(&all.code.any(has_image))
        });
        list.layout.is_unordered = !is_ordered;
        list
    }

    /// Null where it is missing.
    fn one(&self, name: &Code, key: &Str, take: Take) -> Value {
        Value::new(self.containers(name), LIST).then(|all| {
            let it = Code::fresh();
            let is_wanted = code!("{it}.?name.orValue('')")
                .is("==", code!("dyn({})", key.code().split().0))
                & has_image(&it);
            let found = code!("{}.filter({it}, {is_wanted})", all.code);
            let taken = self.taken(&found, take, name, &all.code);
            let first =
                code!("dyn({taken})[?0].orValue(dyn(null))").unknown_if(key.code().split().1);
            Value::new(
                first,
                NULL | if matches!(take, Take::Whole) {
                    MAP
                } else {
                    STRING
                },
            )
        })
    }

    /// A list of what is taken of `some`, which are among `all` of the list `name`. An empty field
    /// is left out.
    fn taken(&self, some: &Code, take: Take, name: &Code, all: &Code) -> Code {
        let (container, full) = (Code::fresh(), Code::fresh());
        let field = |key| match key {
            "jsonPointer" => self.pointer(name, all, &container),
            _ => part_of(&full, key),
        };
        let of_full = |body: Code| {
            code!(
                "{some}.map({container}, [{}].map({full}, {body})[0])",
                full_reference(&image_of(&container))
            )
        };
        match take {
            Take::Key => code!("{some}.map({container}, {container}.name)"),
            Take::Field(key @ ("tag" | "digest")) => {
                code!("{}.filter({full}, {full} != '')", of_full(field(key)))
            }
            Take::Field(key) if FIELDS.contains(&key) => of_full(field(key)),
            Take::Field(_) => code!("[]"),
            Take::Whole => {
                let entry = |key| match key {
                    "tag" | "digest" => code!("?'{key}': optional.ofNonZeroValue({})", field(key)),
                    _ => code!("'{key}': {}", field(key)),
                };
                of_full(code!("dyn({{{}}})", Code::join(FIELDS.map(entry), ", ")))
            }
        }
    }

    fn pointer(&self, name: &Code, all: &Code, container: &Code) -> Code {
        let start = self.scope.by_pod_path(
            |_| None,
            |path| {
                let steps = path.into_iter().flatten().flat_map(|step| ["/", step]);
                Value::literal(&(String::from_iter(steps) + "/spec/").into())
            },
        );
        let index = code!("{}.indexOf(string({container}.name))", names(all));
        code!(
            "(string({}) + {name} + '/' + string({index}) + '/image')",
            start.code
        )
    }
}

fn is_odd(list: &Value) -> Test {
    let is_repeated = |all: &Code| {
        all.any(|it| code!("{all}.indexOf({it})").is("!=", code!("{all}.lastIndexOf({it})")))
    };
    code!("size({})", list.code).is(">", MAX_CONTAINERS)
        | list.any(|it| !it.is(MAP) | !it.field("name").is(STRING))
        | names(&list.code).bind(is_repeated)
}

fn names(containers: &Code) -> Code {
    let it = Code::fresh();
    code!("{containers}.map({it}, string({it}.name))")
}

/// CEL has no sort. The place of each name is the number of those before it.
fn by_name(containers: &Code) -> Code {
    let [all, places, own, other, each] = [(); 5].map(|()| Code::fresh());
    let ranked = code!("{all}.map({own}, size({all}.filter({other}, {other} < {own})))");
    let sorted = code!("{all}.map({each}, {containers}[{places}.indexOf({all}.indexOf({each}))])");
    code!(
        "[{}].map({all}, [{ranked}].map({places}, {sorted})[0])[0]",
        names(containers)
    )
}

fn has_image(container: &Code) -> Test {
    let container = Value::new(container.clone(), ANY);
    container.is(MAP)
        & container.field("image").is(STRING)
        & code!("{}.image.trim()", container.code).is("!=", "''")
}

fn with_images(containers: &Code) -> Code {
    let it = Code::fresh();
    code!("{containers}.filter({it}, {})", has_image(&it))
}

fn image_of(container: &Code) -> Str {
    Str::Computed(code!("{container}.image"))
}

/// Whether the engine can parse it.
pub(super) fn is_valid(image: &Str) -> Test {
    Str::Computed(full_reference(image)).bind(|full| full.matches(VALID) & !full.matches(TOO_LONG))
}

/// With its registry, so it has a `/`.
pub(super) fn full_reference(image: &Str) -> Code {
    let start = (image.matches(NAMES_REGISTRY)).pick(code!("''"), code!("'{DEFAULT_REGISTRY}/'"));
    code!("({start} + string({}))", image.code())
}

/// No part raises an error, even of a reference that is not valid.
fn part_of(full: &Code, key: &str) -> Code {
    let (has_digest, repository) = (
        call!("{full}.contains('@')"),
        code!("{full}.find('^[^/]*/[^:@]*')"),
    );
    match key {
        "registry" => code!("{full}.split('/')[0]"),
        "path" => code!("{full}.find('/[^:@]*').substring(1)"),
        "name" => code!("{repository}.find('[^/]*$')"),
        "tag" => {
            let unless_tagged = has_digest.pick(code!("':'"), code!("':latest'"));
            code!("({full}.find('/[^@]*') + {unless_tagged}).split(':')[1]")
        }
        "digest" => code!("({full} + '@').split('@')[1]"),
        "reference" => has_digest.pick(
            code!("{repository} + '@' + {}", part_of(full, "digest")),
            part_of(full, "referenceWithTag"),
        ),
        _ => code!("({repository} + ':' + {})", part_of(full, "tag")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::k8s::image::Image;

    #[test]
    fn the_regexes_accept_what_the_parser_does() {
        let [names_registry, valid, too_long] =
            [NAMES_REGISTRY, VALID, TOO_LONG].map(|it| crate::expr::re2::compile(it).unwrap());
        let (long, digest) = ("a".repeat(127), format!("@sha256:{}", "0f".repeat(32)));
        let pieces = Vec::from_iter(
            "a a a b1 A 5 / / / : . - _ @ é \n localhost [::1] :80"
                .split(' ')
                .chain([&*long, &long, &digest]),
        );
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..100_000 {
            let length = random.usize(1..8);
            let text = String::from_iter((0..length).map(|_| pieces[random.usize(..pieces.len())]));
            let full = match names_registry.is_match(&text) {
                true => text.clone(),
                false => format!("{DEFAULT_REGISTRY}/{text}"),
            };
            let registry = full
                .split('/')
                .next()
                .filter(|_| valid.is_match(&full) && !too_long.is_match(&full));
            assert_eq!(
                Image::parse(&text).ok().map(|it| it.registry).as_deref(),
                registry,
                "{text}"
            );
            accepted += usize::from(registry.is_some());
        }
        assert!(accepted > 5000, "{accepted}");
    }
}
