//! The parts that every HTML file is made of. Text is escaped here; `markup` alone is taken as it is.

use crate::base::text::{capitalised, shortened};
use crate::catalog::owners::Label;
use crate::render::document::{Cell, Section, Style};
use crate::render::escape::html;
use std::io::{self, Write};

const STYLE: &str = include_str!("style.css");
const SCRIPTS: [&str; 3] = [include_str!("common.js"), include_str!("timeline.js"), include_str!("flame.js")];
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
/// No name of the job's can swell the file.
const LONGEST_TEXT: usize = 1500;

pub(crate) struct Page {
    title: &'static str,
    body: String,
    /// A page of tables alone needs no script.
    has_data: bool,
}

/// A large number with what it is, and a line under it.
pub(crate) struct Figure {
    pub label: String,
    pub value: String,
    pub note: String,
}

pub(crate) fn text(text: &str) -> String {
    html(&shortened(text, LONGEST_TEXT))
}

impl Page {
    pub fn new(title: &'static str) -> Self {
        Self { title, body: String::new(), has_data: false }
    }

    pub fn markup(&mut self, markup: impl AsRef<str>) {
        self.body.extend([markup.as_ref(), "\n"]);
    }

    pub fn header(&mut self, lines: &[String], badges: &[&str]) {
        let badges: String =
            badges.iter().map(|badge| format!("<span class=badge>{}</span>", text(badge))).collect();
        self.markup(format!("<header><p class=brand>stepscope{badges}</p><h1>{}</h1>", self.title));
        lines.iter().for_each(|line| self.caption(line));
        self.markup("</header>");
    }

    /// `tone` is `good`, `bad` or `neutral`.
    pub fn verdict(&mut self, tone: &'static str, verdict: &str) {
        self.markup(format!("<p class='verdict {tone}'>{}</p>", text(verdict)));
    }

    pub fn figures(&mut self, figures: impl IntoIterator<Item = Figure>) {
        self.markup("<dl class=figures>");
        for figure in figures {
            let [label, value, note] = [figure.label, figure.value, figure.note].map(|part| text(&part));
            self.markup(format!("<div><dt>{label}</dt><dd class=value>{value}</dd><dd>{note}</dd></div>"));
        }
        self.markup("</dl>");
    }

    /// Ends the section before it.
    pub fn section(&mut self, title: &str, lead: &str) {
        self.markup(format!("</section><section><h2>{}</h2>", text(title)));
        self.caption(lead);
    }

    pub fn caption(&mut self, caption: &str) {
        if !caption.is_empty() {
            self.markup(format!("<p class=dim>{}</p>", text(caption)));
        }
    }

    pub fn remark(&mut self, lead: &Cell, remark: &str) {
        self.markup(format!(
            "<p class=remark><b>{}</b> {}</p>",
            text(&capitalised(&lead.text)),
            text(remark)
        ));
    }

    /// Each entry is a colour's class and its words.
    pub fn legend<'a>(&mut self, entries: impl IntoIterator<Item = (&'static str, &'a str)>) {
        let entry = |(class, words)| format!("<li><i class={class}></i>{}</li>", text(words));
        self.markup(format!("<ul class=legend>{}</ul>", entries.into_iter().map(entry).collect::<String>()));
    }

    pub fn titled_table(&mut self, section: &Section) {
        if !section.rows.is_empty() {
            self.markup(format!("<h3>{}</h3>", text(&capitalised(&section.title))));
            self.table(section);
        }
    }

    pub fn table(&mut self, section: &Section) {
        let columns = section.used_columns();
        let name = |&(_, name, right): &(usize, &str, bool)| {
            format!("<th{}>{}</th>", if right { " class=number" } else { "" }, capitalised(name))
        };
        self.markup(format!(
            "<div class=table><table><thead><tr>{}<tbody>",
            columns.iter().map(name).collect::<String>()
        ));
        for row in &section.rows {
            let cells = columns.iter().map(|&(index, ..)| row.get(index).map_or_else(|| "<td>".into(), cell));
            let indent =
                row.first().map_or(0, |first| first.text.len() - first.text.trim_start_matches(' ').len());
            let part =
                if indent > 0 { format!(" class=part style=--indent:{indent}") } else { String::new() };
            self.markup(format!("<tr{part}>{}", cells.collect::<String>()));
        }
        self.markup("</table></div>");
    }

    /// Data for the scripts. Without `<`, nothing in it can end its element.
    pub fn data(&mut self, id: &'static str, data: &serde_json::Value) {
        self.has_data = true;
        let json = data.to_string().replace('<', "\\u003c");
        self.markup(format!("<script type=application/json id={id}>{json}</script>"));
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "<!doctype html>\n<html lang=en>\n<head>\n<meta charset=utf-8>")?;
        writeln!(out, "<meta http-equiv=Content-Security-Policy content=\"{POLICY}\">")?;
        writeln!(out, "<meta name=viewport content='width=device-width, initial-scale=1'>")?;
        writeln!(out, "<link rel=icon href=data:,>\n<title>{} · stepscope</title>", self.title)?;
        writeln!(out, "<style>\n{STYLE}</style>\n</head>\n<body>\n<section>\n{}</section>", self.body)?;
        if self.has_data {
            writeln!(
                out,
                "<div id=tip hidden></div>\n<script>\n\"use strict\";\n{}</script>",
                SCRIPTS.concat()
            )?;
        }
        writeln!(out, "</body>\n</html>")
    }
}

fn cell(cell: &Cell) -> String {
    let class = match (cell.share, cell.style) {
        (Some(share), Style::Of(owner)) => {
            return format!("<td class=bar><i class={} style=width:{:.2}%></i>", owner.key(), 100.0 * share);
        }
        (_, Style::Bold) if cell.right => " class='number strong'",
        _ if cell.right => " class=number",
        (_, Style::Bold) => " class=strong",
        (_, Style::Dim) => " class=dim",
        _ => "",
    };
    format!("<td{class}>{}", text(&cell.text))
}
