//! Lists, whose elements may lie several levels down: see [`Layout`].

use serde_json::Value as Json;

use super::Untranslatable;
use super::code::{Code, code};
use super::logic::{FALSE, TRUE, Test};
use super::reads::FieldPath;
use super::schema::Schema;
use super::value::{INT, LIST, Layout, NULL, Value};

/// Each level is a loop inside a loop.
const MAX_DEPTH: usize = 12;

impl Value {
    pub(super) fn list(items: &[Self]) -> Result<Self, Untranslatable> {
        let known = items.iter().map(|item| item.known.as_deref().cloned());
        if let Some(known) = known.collect::<Option<Json>>() {
            return Ok(Self::literal(&known));
        }
        let depth = items.iter().map(|item| item.layout.depth).max();
        let depth = depth.unwrap_or_default();
        let code = Code::list(items.iter().map(|item| item.deepened(depth).code));
        let mut list = Self::typed(&code, LIST).with_items(items);
        for item in items {
            list.layout = list.layout.holding(item)?;
        }
        list.paths = FieldPath::union(items);
        Ok(list)
    }

    /// Stands for each element of this list in turn, under a new loop variable.
    pub(super) fn element(&self) -> Self {
        let schema = self.schema.as_ref().and_then(Schema::element);
        let mut element = Self::of_variable(Code::fresh(), schema);
        element.layout = Layout {
            depth: self.layout.inner_depth,
            inner_depth: 0,
            ..self.layout
        };
        element.paths.clone_from(&self.paths);
        element
    }

    /// Whether `test`, which speaks of `element`, holds for some element of this list.
    pub(super) fn exists(&self, element: &Self, test: Test) -> Test {
        if self.known_list().is_some_and(<[Json]>::is_empty) {
            return FALSE;
        }
        let (mut variable, mut test) = (element.code.clone(), test);
        for _ in 0..self.layout.depth {
            let outer = Code::fresh();
            test = outer.exists(&variable, test);
            variable = outer;
        }
        self.non_null().code.exists(&variable, test)
    }

    /// The same, but unknown for a very long list. One with a schema is measured in `long_lists`.
    pub(super) fn exists_if_short(&self, element: &Self, test: Test) -> Test {
        if self.known.is_some() || self.schema.is_some() {
            return self.exists(element, test);
        }
        // Only the lists that hold the elements are measured.
        let mut outer = self.clone();
        match (self.layout.depth.checked_sub(1), &self.optional) {
            (Some(depth), _) => {
                outer.layout.depth = depth;
                outer.any(|list| list.code.exists_if_short(&element.code, test))
            }
            (None, Some(_)) => self.code.exists_if_short(&element.code, test),
            (None, None) => self
                .code
                .bind(|list| list.exists_if_short(&element.code, test)),
        }
    }

    pub(super) fn any_if_short(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        let element = self.element();
        self.exists_if_short(&element, test(&element))
    }

    pub(super) fn any(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        let element = self.element();
        self.exists(&element, test(&element))
    }

    pub(super) fn all(&self, test: impl FnOnce(&Self) -> Test) -> Test {
        !self.any(|element| !test(element))
    }

    /// Null unless this is a list with an element.
    pub(super) fn first(&self) -> Self {
        let mut list = self.clone();
        while let Some(depth) = list.layout.depth.checked_sub(1) {
            let mut inner = list.with_code(Code::fresh());
            inner.layout.depth = depth;
            let (outer, has_one) = (&list.code, inner.any(|_| TRUE));
            list = inner.with_code(code!("{outer}.filter({}, {has_one})[0]", inner.code));
        }
        let first = self.element().with_code(code!("{}[0]", list.code));
        first.or_null_unless(&(self.is(LIST) & self.any(|_| TRUE)))
    }

    /// Applies `innermost` to each list that holds elements, and `around` to each level above.
    fn rebuild(&self, innermost: impl FnOnce(&Code) -> Code, around: &str) -> Code {
        let mut levels = vec![self.non_null().code];
        levels.extend((0..self.layout.depth).map(|_| Code::fresh()));
        let body = innermost(levels.last().unwrap_or(&self.code));
        let loops = levels.iter().zip(levels.iter().skip(1));
        loops.rfold(body, |body, (list, variable)| {
            code!("{list}.map({variable}, {body}){around}")
        })
    }

    pub(super) fn length(&self) -> Self {
        Self::typed(&self.rebuild(|list| code!("size({list})"), ".sum()"), INT)
    }

    /// `each` of every element for which `filter` holds, less the nulls. Both speak of `element`.
    pub(super) fn project(
        &self,
        element: &Self,
        filter: &Test,
        each: &Self,
    ) -> Result<Self, Untranslatable> {
        if each.schema.is_some() && each.may_be(NULL) {
            return self.project(
                element,
                &(filter.clone() & !each.is(NULL)),
                &each.non_null(),
            );
        }
        if each.code == element.code && *filter == TRUE && !each.may_be(NULL) {
            return Ok(self.clone());
        }
        let schema = each.own_schema().map(Schema::list_of);
        let (variable, (code, is_unknown)) = (&element.code, each.code.split());
        let is_unknown = filter.is_unknown() | filter.surely() & is_unknown;
        let is_unknown = self
            .with_code(self.code.split().0)
            .exists(element, is_unknown);
        let (filter, each) = (&filter.surely(), &each.with_code(code));
        let innermost = |list: &Code| {
            if each.code == *variable {
                return code!(
                    "{list}.filter({variable}, {})",
                    !each.is(NULL) & filter.clone()
                );
            }
            let mapped = match *filter {
                TRUE => code!("{list}.map({variable}, {})", each.code),
                _ => code!("{list}.map({variable}, {filter}, {})", each.code),
            };
            match each.may_be(NULL) {
                true => code!("{mapped}.filter({variable}, {variable} != null)"),
                false => mapped,
            }
        };
        let mut list = Self::typed(&self.rebuild(innermost, "").unknown_if(is_unknown), LIST);
        let layout = Layout {
            inner_depth: 0,
            ..self.layout
        };
        list.layout = layout.holding(each)?;
        list.paths.clone_from(&each.paths);
        list.schema = schema;
        Ok(list)
    }

    pub(super) fn flatten(&self) -> Result<Self, Untranslatable> {
        let (element, levels) = (self.element(), self.layout.inner_depth + 1);
        if !element.may_be(LIST) {
            return Ok(self.clone());
        }
        let lifted = (element.is(LIST)).pick(element.code.clone(), wrapped(&element.code, levels));
        let code = self.rebuild(|list| code!("{list}.map({}, {lifted})", element.code), "");
        let mut flat = self.with_code(code!("dyn({code})"));
        if element.types == LIST {
            (flat.code, flat.schema) = (self.code.clone(), element.schema);
        }
        flat.types = LIST;
        flat.layout.depth += levels;
        flat.layout.inner_depth = 0;
        match flat.layout.depth > MAX_DEPTH {
            true => Err("it flattens too many levels of lists".into()),
            false => Ok(flat),
        }
    }

    /// The same but for the nulls, if this is a list of fields that are lists or null.
    pub(super) fn concatenated(&self) -> Option<Self> {
        let (items, empty) = (self.items()?, Self::literal(&Json::Array(Vec::new())));
        let is_list = |it: &Self| it.non_null().types == LIST && it.layout == Layout::default();
        let part = |it: &Self| it.is(LIST).pick(it.non_null().code, code!("[]"));
        let parts = Code::join(items.iter().map(part), " + ");
        let mut whole = empty.with_code(code!("dyn({parts})"));
        whole.schema = Schema::common(items.iter().map(|it| it.non_null().own_schema()));
        whole.paths.clone_from(&self.paths);
        items.iter().all(is_list).then_some(whole)
    }

    /// The same value, laid out `depth` levels deep if it is a list.
    pub(super) fn deepened(&self, depth: usize) -> Self {
        let levels = depth.saturating_sub(self.layout.depth);
        let is_empty = self.known_list().is_some_and(<[Json]>::is_empty);
        if levels == 0 || is_empty || !self.may_be(LIST) {
            return self.clone();
        }
        let mut deep = self.then(|value| {
            value.with_code((value.is(LIST)).pick(wrapped(&value.code, levels), value.code.clone()))
        });
        deep.layout.depth = depth;
        deep.schema.clone_from(&self.schema);
        deep
    }

    /// Whether CEL's `==` on this and `other` gives what a comparison of the JSON would.
    pub(super) fn is_comparable_to(&self, other: &Self) -> bool {
        !(self.may_be(LIST) && other.may_be(LIST))
            || [self, other]
                .iter()
                .all(|side| side.layout == Layout::default())
    }
}

impl Layout {
    fn holding(self, element: &Value) -> Result<Self, Untranslatable> {
        if element.layout.inner_depth > 0 {
            return Err("it nests flattened lists too deeply".into());
        }
        Ok(Self {
            depth: self.depth,
            inner_depth: self.inner_depth.max(element.layout.depth),
            is_unordered: self.is_unordered || element.layout.is_unordered,
        })
    }
}

fn wrapped(code: &Code, levels: usize) -> Code {
    code!("dyn({}{code}{})", "[".repeat(levels), "]".repeat(levels))
}
