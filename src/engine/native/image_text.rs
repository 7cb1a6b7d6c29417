//! One image reference, spelt and matched as the rules that verify images do it.

use super::Untranslatable;
use super::cel::CelTranslator;
use super::code::{Code, call, code};
use super::images::{TOO_LONG, VALID, full_reference};
use super::logic::{TRUE, Test};
use super::scope::Scope;
use super::text::Str;
use crate::policy::{ImageEntry, ImagePolicy, ImageReference, may_match_by_tag};

/// No part of it raises an error, even if it is not valid.
pub(super) struct ImageText {
    /// With the registry filled in, unless the policy is a CEL one.
    pub(super) whole: Code,
}

impl ImageText {
    /// `test` of a container's image, if it has one.
    pub(super) fn of(container: &Code, is_cel: bool, test: &dyn Fn(&Self) -> Test) -> Test {
        let written = code!("string({container}.image)");
        let whole = match is_cel {
            true => written.clone(),
            false => full_reference(&Str::Computed(written.clone())),
        };
        call!("has({container}.image)")
            & code!("{written}.trim()").is("!=", "''")
            & whole.bind(|whole| {
                test(&Self {
                    whole: whole.clone(),
                })
            })
    }

    /// For learning whether a test can be translated.
    pub(super) fn any() -> Self {
        Self { whole: code!("''") }
    }

    pub(super) fn is_pinned(&self) -> Test {
        call!("{}.contains('@')", self.whole)
    }

    pub(super) fn is_valid(&self) -> Test {
        let whole = Str::Computed(self.whole.clone());
        whole.matches(VALID) & !whole.matches(TOO_LONG)
    }

    fn repository(&self) -> Code {
        code!("{}.find('^([^@]*/)?[^:@]*')", self.whole)
    }

    fn without_digest(&self) -> Code {
        code!("{}.find('^[^@]*')", self.whole)
    }

    pub(super) fn by_digest(&self) -> Code {
        code!("({} + {}.find('(?s)@.*'))", self.repository(), self.whole)
    }

    pub(super) fn by_tag(&self) -> Code {
        let absent = self.is_pinned().pick(code!("':'"), code!("':latest'"));
        code!(
            "({} + {absent}).find('^(.*/)?[^:]*:[^:]*')",
            self.without_digest()
        )
    }

    /// `others` count only beside a digest.
    fn any_spelling(
        &self,
        plain: Code,
        others: Vec<Code>,
        test: impl FnOnce(&Str) -> Test,
    ) -> Test {
        let pinned = others.into_iter().chain([self.by_digest(), plain.clone()]);
        let all = self
            .is_pinned()
            .pick(Code::list(pinned), Code::list([plain]));
        let spelling = Code::fresh();
        match test(&Str::Computed(spelling.clone())).possibly() {
            fixed @ Test::Fixed(_) => fixed,
            test => all.exists(&spelling, test),
        }
    }

    pub(super) fn is_named_by(&self, entry: &ImageEntry) -> Test {
        if entry
            .references
            .iter()
            .all(|it| is_about_repository(it.as_str()))
        {
            let whole = Str::Computed(self.whole.clone());
            return whole.fits_any(&entry.references);
        }
        self.any_spelling(self.by_tag(), vec![self.whole.clone()], |it| {
            it.fits_any(&entry.references)
        })
    }

    /// An expression that raises an error counts as naming the image.
    pub(super) fn is_referenced_by(
        &self,
        policy: &ImagePolicy,
        scope: &Scope,
    ) -> Result<Test, Untranslatable> {
        let (mut any, mut failure) = (Test::from(policy.references.is_empty()), None);
        let spelt = |for_glob: Option<Code>, test: &mut dyn FnMut(&Str) -> Test| {
            let others = for_glob.into_iter().chain([self.without_digest()]);
            self.any_spelling(self.whole.clone(), others.collect(), test)
        };
        for reference in &policy.references {
            any = any
                | match reference {
                    ImageReference::Glob(glob) => {
                        let regex = glob.glob().regex().trim_start_matches("(?-u)");
                        match is_about_repository(glob.glob().glob()) {
                            true => Str::Computed(self.whole.clone()).matches(regex),
                            false => spelt(Some(self.by_tag()), &mut |it| it.matches(regex)),
                        }
                    }
                    ImageReference::Expression(expression) => spelt(None, &mut |it| {
                        let translator = CelTranslator::new(&policy.check.program, scope);
                        let term = translator.with_reference(it.code()).expression(expression);
                        term.map_err(|why| failure = Some(why))
                            .map_or(TRUE, |it| it.not_false())
                    }),
                };
        }
        failure.map_or(Ok(any), Err)
    }

    /// Whether a digest would cost an image that has none its skip.
    pub(super) fn is_skipped_by_tag(&self, entry: &ImageEntry) -> Test {
        let pinned = code!("({} + '@sha256:{:064}')", self.repository(), 0);
        Test::from(
            !entry
                .skipped
                .iter()
                .all(|it| is_about_repository(it.as_str())),
        ) & is_skipped(entry, self.by_tag())
            & !is_skipped(entry, pinned)
    }
}

pub(super) fn is_skipped(entry: &ImageEntry, spelling: Code) -> Test {
    Str::Computed(spelling).bind(|it| it.fits_any(&entry.skipped))
}

/// Whether it matches either every spelling of an image or none.
fn is_about_repository(glob: &str) -> bool {
    !may_match_by_tag(glob) && !glob.ends_with(":*") && !glob.ends_with("@*")
}
