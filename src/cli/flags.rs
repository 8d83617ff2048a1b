//! Builds the flags from each command's declared settings, and turns the typed flags back into settings.
//!
//! clap only splits the arguments. Each value is passed on as text, and its setting parses and checks it.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde_json::{Map, Value};

use crate::settings::{Field, Form};
use crate::{Result, commands};

/// A value parser that accepts any text, but still lists a setting's choices in help and in completions.
#[derive(Clone)]
struct AnyText(Vec<PossibleValue>);

impl TypedValueParser for AnyText {
    type Value = String;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, value: &OsStr) -> Result<String, clap::Error> {
        StringValueParser::new().parse_ref(command, flag, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        (!self.0.is_empty()).then(|| Box::new(self.0.iter().cloned()) as _)
    }
}

fn placeholder(field: &Field) -> String {
    let word = match field.form {
        form if form.is_file() => "FILE",
        Form::Checkpoint | Form::Result => "DIR",
        Form::Path => "PATH",
        Form::Whole => "N",
        Form::Real => "NUMBER",
        Form::Numbers => "LIST",
        Form::Size => "SIZE",
        Form::Prompt => "TEXT",
        Form::Columns => "NAME=VALUE",
        _ => field.name,
    };
    word.to_uppercase()
}

fn flag(field: &Field) -> Arg {
    let default = field.typed_default().map_or(String::new(), |default| format!(" [default: {default}]"));
    let mut flag = Arg::new(field.name).help(format!("{}{default}", field.help())).help_heading(field.heading);
    if !field.is_positional {
        flag = flag.long(field.name.replace('_', "-")).aliases(field.alias.map(|alias| alias.replace('_', "-")));
    }
    flag = flag.hide(field.is_hidden).required(field.is_required);
    if field.form == Form::Switch {
        return flag.action(ArgAction::SetTrue);
    }
    let choices = field.choices.iter().map(|(word, help)| PossibleValue::new(word).help(help));
    let is_free_text = matches!(field.form, Form::Prompt | Form::Text | Form::Label) && field.choices.is_empty();
    flag.action(if field.takes_many { ArgAction::Append } else { ArgAction::Set })
        .num_args(if field.takes_many && field.is_positional { 1..=usize::MAX } else { 1..=1 })
        .value_name(placeholder(field))
        .value_parser(AnyText(choices.collect()))
        .allow_hyphen_values(is_free_text || matches!(field.form, Form::Spans | Form::Reals))
        .allow_negative_numbers(true)
}

/// The clap parser for all commands.
pub(super) fn parser() -> Command {
    let group = |name: &'static str, about: &'static str, example: &str| {
        let command = Command::new(name).about(about).after_help(format!("Example:\n  chainprobe {example}"));
        command.subcommand_required(true).arg_required_else_help(true)
    };
    let about = "Looks inside frozen language models: activation patching, circuits, probes, LoRA, and how far they follow a chain";
    let mut all = group("chainprobe", about, "reach --model smollm2-135m --n 50").version(crate::saved::VERSION);
    let mut lab = group("lab", "Train small models from scratch, and graft, inspect and prune them", "lab train set");
    for (name, fields) in commands::ALL.iter() {
        let command = |name: &'static str| {
            Command::new(name).about(fields.about).after_help(&fields.after_help).args(fields.all.iter().map(flag))
        };
        match name.strip_prefix("lab ") {
            Some(name) => lab = lab.subcommand(command(name)),
            None => all = all.subcommand(command(name).visible_aliases((name == "cutoff").then_some("predict"))),
        }
    }
    let shell =
        Arg::new("shell").help("The shell").required(true).value_parser(clap::value_parser!(clap_complete::Shell));
    let example = "Example:\n  chainprobe completions bash > ~/.local/share/bash-completion/completions/chainprobe";
    all.subcommand(lab).subcommand(
        Command::new("completions").about("Print a shell's completion script").after_help(example).arg(shell),
    )
}

/// The name of the command that was typed, and that command's parsed arguments.
pub(super) fn chosen(all: &ArgMatches) -> (String, &ArgMatches) {
    let path: Vec<_> = std::iter::successors(all.subcommand(), |(_, outer)| outer.subcommand()).collect();
    let name = path.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(" ");
    (name, path.last().map_or(all, |(_, own)| own))
}

/// The settings that were typed, by name.
pub(super) fn given(name: &str, typed: &ArgMatches) -> Value {
    let value = |field: &Field| match field.form {
        Form::Switch => typed.get_flag(field.name).then_some(Value::Bool(true)),
        _ if field.takes_many => Some(typed.get_many::<String>(field.name)?.cloned().collect()),
        _ => typed.get_one::<String>(field.name).cloned().map(Value::String),
    };
    let fields = commands::ALL.iter().filter(|(own, _)| own == name).flat_map(|(_, fields)| &fields.all);
    fields.filter_map(|field| Some((field.name.to_owned(), value(field)?))).collect::<Map<_, _>>().into()
}
