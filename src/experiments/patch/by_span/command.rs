//! From the settings of `patch` to a job that patches spans.

use super::cases::{Case, Fact, ROLES, SUBJECT};
use super::{Along, Noise, Plan, Protocol};
use crate::checkpoint::Architecture;
use crate::engine::SiteKind;
use crate::error::{require, set_to, setting};
use crate::experiments::directions::{Directions, random_subspace};
use crate::experiments::pairs::{TokenizedPairs, Uneven};
use crate::experiments::patch::{Direction, Settings};
use crate::experiments::prelude::*;
use crate::experiments::setup::{pick, read_programs};
use crate::experiments::{MarginKind, spelling};
use crate::settings::List;
use crate::tasks::Program;
use crate::tasks::positions::{SpanList, Within};

/// The paper's noise, in standard deviations of the embeddings, and its number of draws.
const USUAL_NOISE: f64 = 3.0;
const USUAL_DRAWS: usize = 10;

pub(in crate::experiments::patch) fn prepare(mut settings: Settings, caller: &Caller) -> Result<Job> {
    let session = Session::patching(caller, &mut settings.measuring)?;
    let checkpoint = &*session.checkpoint;
    let directions = settings.along.as_ref().map(|path| Directions::read(path, checkpoint)).transpose()?;
    let plans = plans(&settings, directions.as_ref(), checkpoint.architecture())?;
    let of_directions = directions.as_ref().and_then(|own| own.note.clone());
    let Settings { metric, direction, .. } = settings;
    let mut protocol = Protocol { spans: Vec::new(), metric, direction, noise: None, plans, seed: session.seed };

    let Some(path) = settings.programs.clone() else {
        let usual = || "changed:last,last".parse::<SpanList>().map_err(crate::Error::failure);
        let spans = settings.positions.insert(settings.positions.clone().map_or_else(usual, Ok)?).clone();
        protocol.spans = spans.names();
        // The spans say which tokens go together, so the prompts may differ in length.
        let uneven = if settings.pairs.uneven == Uneven::Skip { Uneven::Skip } else { Uneven::Align };
        let mut written = settings.pairs.read_spanned(&spans)?;
        if let Some(directions) = &directions {
            written = directions.held_out(&written, |pair| vec![pair.clean.clone(), pair.corrupt.clone()])?;
        }
        let given = TokenizedPairs::in_session(&session, written, uneven)?;
        given.spanned(&spans, checkpoint.tokenizer())?;
        let of_spans = directions.and_then(|own| own.note_on_spans(&protocol.spans));
        return given.job(session.job(&settings)?.noting(of_directions).noting(of_spans), move |subject, given| {
            let pairs = given.spanned(&spans, subject.tokenizer())?;
            let cases: Vec<Case> = pairs.iter().map(|pair| Case::of_pair(pair, direction)).collect();
            Product::of(&protocol.run(subject, &cases)?)
        });
    };

    let scale = *settings.noise.get_or_insert(USUAL_NOISE);
    let draws = *settings.draws.get_or_insert(USUAL_DRAWS);
    let spans = settings.positions.clone();
    let columns = [vec![SUBJECT.into()], spans.as_ref().map_or(Vec::new(), SpanList::columns)].concat();
    let programs = read_programs(&path, &settings.pairs.table.columns().with_spans(columns), checkpoint)?;
    let held_out = directions.map(|own| own.held_out(&programs, |program| vec![program.asked()])).transpose()?;
    let programs = pick(&held_out.unwrap_or(programs), None, settings.n)?;
    let answer_of = |program: &Program| program.answers()[program.queried_chain()].clone();
    let facts = programs.try_map_with_texts(|program, texts| {
        let (tokenizer, prompt) = (checkpoint.tokenizer(), program.asked());
        let question = tokenizer.tokenize(checkpoint.architecture(), &prompt, &[answer_of(program)])?;
        let ids = question.ids.clone();
        Fact::new(question, &Within::new(tokenizer, &prompt, &ids, texts), spans.as_ref())
    })?;
    protocol.spans = spans.map_or(ROLES.map(String::from).into(), |list| list.names());
    protocol.metric = MarginKind::Probability;
    protocol.direction = Direction::Restore;

    let answered: Vec<_> = programs.values.iter().map(|program| (program.asked(), answer_of(program))).collect();
    let prompts: Vec<_> = programs.values.iter().map(Program::asked).collect();
    let job = session.job(&settings)?.depends("programs", &programs.values)?.with_spans(&programs)?;
    job.noting(programs.notes.clone()).noting(of_directions).reading(&prompts)?.on_subject(move |subject| {
        let other_spelling = spelling::check(subject, &answered)?;
        let noise = Noise { deviation: scale * subject.model.embedding_deviation()?, draws };
        let width = subject.shape().width;
        let cases: Vec<Case> =
            facts.iter().map(|(place, fact)| Case::of_fact(place.row, fact, noise, width, protocol.seed)).collect();
        protocol.noise = Some(noise);
        Product::of(&protocol.run(subject, &cases)?)?.with_field("other_spelling", other_spelling)
    })
}

/// A grid for each kind of site, and with directions a second one for as many random directions.
fn plans(settings: &Settings, directions: Option<&Directions>, shape: &Architecture) -> Result<Vec<Plan>> {
    let sites = settings.kinds()?;
    let is_stream = |site: &SiteKind| matches!(site, SiteKind::Resid | SiteKind::Mid);
    require!(
        settings.window.is_none_or(|window| window == 1 || !sites.iter().all(is_stream)),
        "{} is for what blocks add, as with {}. The residual stream at one layer already holds all before it",
        setting("window"),
        set_to("site", "mlp,attn")
    );
    // The paper restores 10 of 48 blocks.
    let of_tracing = (10 * shape.layers).div_ceil(48);
    let usual_window = if settings.programs.is_some() && directions.is_none() { of_tracing } else { 1 };
    let mut plans = Vec::new();
    for site in sites {
        require!(site != SiteKind::Pattern, "{} is patched only token by token, and not by span", set_to("site", site));
        let layers = match (&settings.layers, directions.and_then(Directions::layers)) {
            (Some(List(layers)), _) => layers.clone(),
            (None, Some(layers)) => layers,
            (None, None) => site.sites(shape)?.iter().map(|site| site.layer()).collect(),
        };
        require!(!layers.is_empty(), "the file of {} has no direction at any layer", setting("along"));
        layers.iter().try_for_each(|&layer| site.at(layer).check(shape))?;
        let window = if is_stream(&site) { 1 } else { settings.window.unwrap_or(usual_window) };
        let Some(directions) = directions else {
            plans.push(Plan {
                site,
                window,
                along: None,
                layers: layers.into_iter().map(|layer| (layer, None)).collect(),
            });
            continue;
        };
        directions.check_site(site, shape)?;
        let (mut given, mut random) = (Vec::new(), Vec::new());
        for layer in layers {
            let span = directions.span_at(layer)?;
            random.push((
                layer,
                Some(random_subspace(span.rank(), span.width(), settings.measuring.common.seed, layer)?),
            ));
            given.push((layer, Some(span)));
        }
        plans.push(Plan { site, window, along: Some(Along::Given), layers: given });
        plans.push(Plan { site, window, along: Some(Along::Random), layers: random });
    }
    Ok(plans)
}
