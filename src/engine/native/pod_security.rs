//! `validate.podSecurity`: one pass over the Pod's spec, and one over its containers.

use super::Untranslatable;
use super::check::CheckResult;
use super::code::{Code, LIST_LIMITS, call, code};
use super::logic::{FALSE, TRUE, Test};
use super::pod::{any_container_list, any_field, field_at, has_field, is_set};
use super::reads::Extent;
use super::scope::Scope;
use super::text::Str;
use super::value::{ANY, INT, LIST, MAP, NULL, STRING, Value};
use super::waivers::FieldName::{Computed, InPart};
use super::waivers::{BY_POSITION, PartWaivers, PodPart, Waiver, names_position};
use crate::engine::pod_security::standards::{
    self, ADDED, Allowed, DROPPED, LOCAL_PROFILE, PodParts, Restriction, UNSET, allowed_by,
};
use crate::engine::pod_security::template_path;
use crate::policy::pod_security::{PodSecurity, Version};

/// What a rule's exceptions and the old object change about its standard.
pub(super) struct Excuses<'a> {
    pub(super) waivers: &'a [Waiver<'a>],
    /// Where a violation in the old object excuses the new one.
    pub(super) by_old_object: Test,
    /// Whether a waiver that is not exact errs towards passing.
    pub(super) is_lenient: bool,
}

impl Excuses<'_> {
    pub(super) const NONE: Self = Self {
        waivers: &[],
        by_old_object: FALSE,
        is_lenient: false,
    };
}

impl Scope<'_> {
    /// The time to compile a test grows with the square of its length, and this one is long. So it
    /// is written once for both objects and all kinds, and is told what to answer where it cannot tell.
    pub(super) fn pod_security(
        &self,
        standard: &PodSecurity,
        excuses: &Excuses,
    ) -> Result<CheckResult, Untranslatable> {
        if standard.exclude.iter().any(names_position) {
            return Err(BY_POSITION.into());
        }
        let object = self.object();
        let path = |kind: &str| Some(template_path(kind));
        let violates = |is_new: &Test, errs_to_failing: bool| {
            let own = (standard.exclude.iter()).map(|exclusion| Waiver {
                exclusion,
                applies: TRUE,
                is_exact: true,
            });
            let others = excuses.waivers.iter().map(|it| {
                let counts =
                    Test::from(it.is_exact) | is_new.clone().negated_if(!excuses.is_lenient);
                Waiver {
                    applies: counts & it.applies.clone(),
                    ..*it
                }
            });
            let waivers = &Vec::from_iter(own.chain(others));
            let doubt_violates = &is_new.clone().negated_if(!errs_to_failing);
            let either = Value::choose(is_new, &object, &Value::typed(&"oldObject", MAP));
            self.shared_pod_in(&either, path).bind(|template| {
                template.select("spec").bind(|spec| {
                    let pod = Pod {
                        scope: self,
                        standard,
                        waivers,
                        doubt_violates,
                        template,
                        spec,
                    };
                    spec.is(MAP) & pod.fails()
                })
            })
        };
        let fails = |errs_to_failing, is_excusable: Test| {
            if is_excusable == FALSE {
                return violates(&TRUE, errs_to_failing);
            }
            let flag = Code::fresh();
            let is_new = Test::of(flag.clone());
            let exists = is_new.clone() | code!("request.operation").is("==", "'UPDATE'");
            let each = exists & violates(&is_new, errs_to_failing);
            let both = code!("[true, false].map({flag}, {each})").part();
            both.bind(|both| call!("{both}[0]") & !(call!("{both}[1]") & is_excusable))
        };
        let by_old = &excuses.by_old_object;
        let fails = match standards::checks(standard).next() {
            Some(_) => Test::between(
                fails(false, by_old.possibly()),
                fails(true, by_old.surely()),
            ),
            None => FALSE,
        };
        let errs = !self.pod_in(&object, path).select("spec").is(MAP);
        let skips = Test::any(excuses.waivers.iter().map(|it| it.applies.clone())) & !fails.clone();
        Ok(CheckResult::new(errs, fails, skips).map(|test| !object.is(NULL) & test))
    }
}

struct Pod<'a> {
    scope: &'a Scope<'a>,
    standard: &'a PodSecurity,
    waivers: &'a [Waiver<'a>],
    /// The answer where the API server cannot tell.
    doubt_violates: &'a Test,
    template: &'a Value,
    spec: &'a Value,
}

#[derive(Clone, PartialEq)]
enum FieldTest {
    /// It is set to anything else.
    Unless(Allowed),
    /// This speaks of [`field_at`] the path.
    Holds(Test),
}

/// The ways in which one part of a Pod can violate the standards.
#[derive(Default)]
struct Violations {
    /// Each is asked only where the field at its path is there.
    of_fields: Vec<(&'static str, FieldTest)>,
    others: Vec<Test>,
}

impl Pod<'_> {
    fn fails(&self) -> Test {
        let in_containers = any_container_list(self.spec, |name, list| {
            let container = list.element();
            let part = PodPart {
                value: container.clone(),
                list: Some(name.clone()),
            };
            let fails = self.violates(&part);
            if fails == FALSE {
                return FALSE;
            }
            self.scope.reads.note(list, Extent::Presence);
            let fails = container.is(MAP).choose(fails, self.doubt_violates.clone());
            let [_, limit] = LIST_LIMITS;
            self.if_short(list, limit, list.code.exists(&container.code, fails))
        });
        let (value, list) = (self.spec.clone(), None);
        self.violates(&PodPart { value, list }) | in_containers
    }

    fn if_short(&self, list: &Value, limit: char, test: Test) -> Test {
        let is_long = code!("size({})", list.code).is(">", limit);
        is_long.choose(self.doubt_violates.clone(), test)
    }

    /// Whether an element of a list, or a key of a map, `violates`.
    fn any_violation(&self, list: &Value, violates: impl FnOnce(&Value) -> Test) -> Test {
        let [limit, _] = LIST_LIMITS;
        match list.any(violates) {
            FALSE => FALSE,
            test => self.if_short(list, limit, test),
        }
    }

    fn violates(&self, part: &PodPart) -> Test {
        let (mut on_any, mut on_linux) = (Violations::default(), Violations::default());
        let (all, reads, version) = (self.waivers, self.scope.reads, self.standard.version);
        for check in standards::checks(self.standard) {
            let mut finder = Finder {
                pod: self,
                part: &part.value,
                waivers: PartWaivers {
                    all,
                    control: check.control,
                    part,
                    reads,
                    doubt_violates: self.doubt_violates,
                },
                found: if check.spares_windows(version) {
                    &mut on_linux
                } else {
                    &mut on_any
                },
            };
            let own = if part.list.is_some() {
                PodParts::Containers
            } else {
                PodParts::Spec
            };
            (check.restrictions.iter()).for_each(|it| finder.restriction(it, own));
        }
        (on_linux.of_fields).retain(|it| !on_any.of_fields.contains(it));
        let test = |test: &FieldTest, field: &Value| match test {
            FieldTest::Unless(allowed) => !allows(*allowed, version, field) & !field.is(NULL),
            FieldTest::Holds(test) => test.clone(),
        };
        let [on_any, on_linux] = [on_any, on_linux]
            .map(|it| any_field(&part.value, &it.of_fields, &test) | Test::any(it.others));
        if on_linux == FALSE {
            return on_any;
        }
        reads.content(&field_at(self.spec, "os.name"));
        on_any | on_linux & !has_field(self.spec, "os.name", |os| os.code.is("==", "'windows'"))
    }
}

/// Collects the violations of one control in one part.
struct Finder<'a> {
    pod: &'a Pod<'a>,
    part: &'a Value,
    waivers: PartWaivers<'a>,
    found: &'a mut Violations,
}

impl Finder<'_> {
    /// `own` is what the part is.
    fn restriction(&mut self, restriction: &Restriction, own: PodParts) {
        let covers = |parts| parts == own || parts == PodParts::Both;
        match (restriction, own) {
            (&Restriction::Field(parts, fields), _) if covers(parts) => {
                fields
                    .iter()
                    .for_each(|&(path, allowed)| self.field(path, allowed));
            }
            (&Restriction::Inherited(path, allowed), _) => {
                self.field(path, allowed);
                if own == PodParts::Containers {
                    let is_unset = !is_set(self.pod.spec, path) & !is_set(self.part, path);
                    let is_waived = self.waivers.waive(&InPart(path), &|_| TRUE);
                    self.add(
                        is_unset & !is_waived,
                        &[self.part, self.pod.spec].map(|it| field_at(it, path)),
                    );
                }
            }
            (&Restriction::Explicit(path, allowed), PodParts::Containers) => {
                self.explicit(path, allowed)
            }
            (&Restriction::CapabilityLists { may_add, drops_all }, PodParts::Containers) => {
                self.added_capabilities(may_add);
                if drops_all {
                    self.kept_capabilities();
                }
            }
            (
                &Restriction::Element {
                    parts,
                    list,
                    key,
                    allowed,
                    may_be_unset,
                },
                _,
            ) if covers(parts) => {
                self.element(list, key, allowed, may_be_unset);
            }
            (Restriction::NoHostPath, PodParts::Spec) => self.host_paths(),
            (&Restriction::VolumeSources(safe), PodParts::Spec) => self.volume_sources(safe),
            (&Restriction::Annotations(prefix, allowed), PodParts::Spec) => {
                self.annotations(allowed, &[prefix], |key| key.fits(&format!("{prefix}*")));
            }
            (
                &Restriction::PartAnnotations {
                    pod,
                    container,
                    allowed,
                },
                PodParts::Spec,
            ) => {
                let Pod { spec, scope, .. } = *self.pod;
                let is_of_container = |key: &Str| {
                    any_container_list(spec, |_, list| {
                        self.pod.any_violation(list, |it| {
                            let name = it.select("name");
                            scope.reads.content(&name);
                            name.is(STRING)
                                & key.equals(&Str::join(vec![container.into(), name.text()]))
                        })
                    })
                };
                self.annotations(allowed, &[pod, container], |key| {
                    key.equals(&pod.into())
                        | key.fits(&format!("{container}*")) & is_of_container(key)
                });
            }
            _ => {}
        }
    }

    /// A field that is waived altogether is not read, so a mutation of it does not matter.
    fn note(&self, test: &Test, read: &[Value]) {
        if *test != FALSE {
            read.iter().for_each(|it| self.pod.scope.reads.content(it));
        }
    }

    fn add(&mut self, test: Test, read: &[Value]) {
        self.note(&test, read);
        self.found.others.push(test);
    }

    fn add_field(&mut self, path: &'static str, test: Test, read: Value) {
        self.note(&test, &[read]);
        self.found.of_fields.push((path, FieldTest::Holds(test)));
    }

    fn forbids(&self, allowed: Allowed, value: &Value) -> Test {
        !allows(allowed, self.pod.standard.version, value)
    }

    fn field(&mut self, path: &'static str, allowed: Allowed) {
        let value = field_at(self.part, path);
        let is_waived = self.waivers.waive_value(&InPart(path), &value);
        if is_waived == FALSE {
            self.pod.scope.reads.content(&value);
            return (self.found.of_fields).push((path, FieldTest::Unless(allowed)));
        }
        self.add_field(
            path,
            self.forbids(allowed, &value) & !value.is(NULL) & !is_waived,
            value,
        );
    }

    fn explicit(&mut self, path: &'static str, allowed: Allowed) {
        self.field(path, allowed);
        let (context, name) = ("securityContext", InPart(path));
        let with_context = self.waivers.waive(&name, &|is_listed| {
            is_listed(&Value::literal(&UNSET.into()))
        });
        let without = self.waivers.waive(&name, &|_| TRUE);
        if with_context != without {
            (self.pod.scope.reads).note(&field_at(self.part, context), Extent::Presence);
        }
        let is_waived = is_set(self.part, context).choose(with_context, without);
        self.add(
            !is_set(self.part, path) & !is_waived,
            &[field_at(self.part, path)],
        );
    }

    fn added_capabilities(&mut self, allowed: Allowed) {
        let (list, name) = (field_at(self.part, ADDED), InPart(ADDED));
        let is_waived = self.waivers.waive(&name, &|is_listed| {
            !self
                .pod
                .any_violation(&list, |it| self.forbids(allowed, it) & !is_listed(it))
        });
        let in_list = self
            .pod
            .any_violation(&list, |it| self.forbids(allowed, it))
            & !is_waived;
        let otherwise = !list.is(NULL) & !self.waivers.waive_value(&name, &list);
        self.add_field(ADDED, list.is(LIST).choose(in_list, otherwise), list);
    }

    fn kept_capabilities(&mut self) {
        let list = field_at(self.part, DROPPED);
        let if_list = |test: Test| has_field(self.part, DROPPED, |it| it.is(LIST) & test.clone());
        let is_waived = self.waivers.waive(&InPart(DROPPED), &|is_listed| {
            !if_list(self.pod.any_violation(&list, |it| !is_listed(it)))
        });
        let drops_all = if_list(Code::string("ALL").is("in", &list.code));
        self.add(!drops_all & !is_waived, &[list]);
    }

    /// `test` is given each element of the list at `path`, and `key` leads to what it reads there.
    fn in_list(
        &mut self,
        path: &'static str,
        key: Option<&str>,
        test: impl FnOnce(&Self, &Value) -> Test,
    ) {
        let list = field_at(self.part, path);
        let test = list.is(LIST) & self.pod.any_violation(&list, |it| test(self, it));
        self.add_field(
            path,
            test,
            key.map_or_else(|| list.clone(), |key| field_at(&list, key)),
        );
    }

    fn element(&mut self, list: &'static str, key: &str, allowed: Allowed, may_be_unset: bool) {
        self.in_list(list, Some(key), |this, element| {
            let name = format!("{list}[0].{key}");
            let violates = |value: &Value| {
                this.forbids(allowed, value)
                    & !(Test::from(may_be_unset) & value.is(NULL))
                    & !this.waivers.waive_value(&InPart(&name), value)
            };
            match may_be_unset {
                true => element.is(MAP) & has_field(element, key, violates),
                false => violates(&element.select(key)),
            }
        });
    }

    fn host_paths(&mut self) {
        self.in_list("volumes", Some("hostPath"), |this, volume| {
            let path = field_at(volume, "hostPath")
                .select("path")
                .then(|path| Value::choose(&path.is(NULL), &Value::literal(&"".into()), path));
            let is_waived = (this.waivers).waive(&InPart("volumes[0].hostPath"), &|is_listed| {
                path.bind(is_listed)
            });
            volume.is(MAP) & is_set(volume, "hostPath") & !is_waived
        });
    }

    fn volume_sources(&mut self, safe: &[&str]) {
        self.in_list("volumes", None, |this, volume| {
            volume.is(MAP)
                & volume.any_entry(|source, value| {
                    let name = Computed(Str::join(vec!["spec.volumes[0].".into(), source.clone()]));
                    !source.is_among(["name"].iter().chain(safe).copied())
                        & !value.is(NULL)
                        & !this.waivers.waive(&name, &|_| TRUE)
                })
        });
    }

    /// Each key that `applies` has one of the `starts`.
    fn annotations(
        &mut self,
        allowed: Allowed,
        starts: &[&'static str],
        applies: impl Fn(&Str) -> Test,
    ) {
        let all = self.pod.template.select("metadata").select("annotations");
        let test = all.bind(|map| {
            map.is(MAP)
                & self.pod.any_violation(map, |key| {
                    let (value, key) = (
                        Value::new(code!("{}[{}]", map.code, key.code), ANY),
                        key.text(),
                    );
                    let name = Computed(Str::join(vec![
                        "metadata.annotations[".into(),
                        key.clone(),
                        "]".into(),
                    ]));
                    applies(&key)
                        & self.forbids(allowed, &value)
                        & !self.waivers.waive_value(&name, &value)
                })
        });
        for start in starts.iter().filter(|_| test != FALSE) {
            self.pod.scope.reads.note(&all, Extent::Entries(start));
        }
        self.found.others.push(test);
    }
}

fn allows(allowed: Allowed, version: Version, value: &Value) -> Test {
    match allowed {
        Allowed::Flag(flag) => value.code.is("==", flag),
        Allowed::Zero => value.code.is("==", 0),
        Allowed::NonZero => value.is(INT) & value.code.is("!=", 0),
        Allowed::Texts(texts) => value.text().is_among(texts.iter().copied()),
        Allowed::TextsSince(texts) => value.text().is_among(allowed_by(version, texts)),
        Allowed::Profiles(texts) => {
            value.text().is_among(texts.iter().copied())
                | value.is(STRING) & value.text().fits(&format!("{LOCAL_PROFILE}*"))
        }
    }
}
