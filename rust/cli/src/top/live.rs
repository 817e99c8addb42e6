//! The table on a terminal, asked for anew every second.

use std::io::{self, Write};
use std::sync::mpsc::{self, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{PrintStyledContent, StyledContent, Stylize};
use crossterm::terminal::{self as tty, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::hosts::{Answers, Hosts};
use super::table::{self, Kind, Sort};
use crate::terminal::escape;

const PAUSE: Duration = Duration::from_secs(1);
/// With more zones than leave each so many rows, the table scrolls.
const FEWEST_ROWS: usize = 3;

struct View {
    answers: Answers,
    sort: Sort,
    rows: Option<usize>,
    scrolled: usize,
    /// The table stands still, so that an ID can be copied.
    is_paused: bool,
}

enum News {
    Answers(Answers),
    Terminal(Event),
    End,
}

/// Dropping it gives the terminal back as it was.
struct Screen;

pub fn run(hosts: Hosts, sort: Sort, rows: Option<usize>) -> Result<()> {
    let mut view = View { answers: hosts.ask(), sort, rows, scrolled: 0, is_paused: false };
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let (_screen, (sender, news)) = (Screen::take()?, mpsc::channel());
    // Each has a thread, since crossterm's reading never returns once the terminal is gone.
    watch(&sender, move || {
        signals.forever().next();
        News::End
    });
    watch(&sender, || event::read().map_or(News::End, News::Terminal));
    watch(&sender, move || {
        thread::sleep(PAUSE);
        News::Answers(hosts.ask())
    });
    loop {
        view.draw()?;
        match news.recv()? {
            News::End => return Ok(()),
            News::Answers(answers) if !view.is_paused => view.answers = answers,
            News::Terminal(Event::Key(key)) => match key.code {
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('r') if view.sort == Sort::Refused => view.sort = Sort::Requests,
                KeyCode::Char('r') => view.sort = Sort::Refused,
                KeyCode::Char(' ') => view.is_paused ^= true,
                KeyCode::Down => view.scrolled += 1,
                KeyCode::Up => view.scrolled = view.scrolled.saturating_sub(1),
                _ => {}
            },
            _ => {}
        }
    }
}

fn watch(sender: &Sender<News>, mut wait: impl FnMut() -> News + Send + 'static) {
    let sender = sender.clone();
    thread::spawn(move || while sender.send(wait()).is_ok() {});
}

impl View {
    fn draw(&mut self) -> io::Result<()> {
        let (width, height) = tty::size().map(|(width, height)| (width.into(), height.into()))?;
        let mut frame = Vec::new();
        for (row, line) in (0..).zip(self.lines(width, height).into_iter().take(height)) {
            // An address that was cut without a mark would pass for another.
            let text = console::truncate_str(line.content(), width, "…");
            let (clear, line) = (Clear(ClearType::CurrentLine), line.style().apply(text));
            queue!(frame, cursor::MoveTo(0, row), clear, PrintStyledContent(line))?;
        }
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }

    /// Enough to fill the screen.
    fn lines(&mut self, width: usize, height: usize) -> Vec<StyledContent<String>> {
        let Answers { busiest, answered, failures } = &mut self.answers;
        self.sort.apply(busiest);
        let title = format!(
            "{}, {answered} of {} hosts, by {}   r sort  space pause  q quit",
            if self.is_paused { "Paused" } else { "The last minute" },
            *answered + failures.len(),
            if self.sort == Sort::Refused { "refusals" } else { "requests" },
        );
        let mut lines = vec![title.stylize()];
        lines.extend(failures.iter().take(height / 3).map(|failure| escape(failure).red().bold()));
        lines.push(format!("{:width$}", table::HEAD).reverse());

        let room = height.saturating_sub(lines.len());
        let fits = |&rows: &usize| {
            busiest.zones.values().map(|list| 1 + list.len().min(rows)).sum::<usize>() <= room
        };
        let rows = self.rows.or_else(|| (FEWEST_ROWS..room).rfind(fits));
        let table = table::lines(busiest, rows.unwrap_or(FEWEST_ROWS));
        self.scrolled = self.scrolled.min(table.len().saturating_sub(room));
        lines.extend(table[self.scrolled..].iter().map(|line| match line.kind {
            Kind::Zone => escape(&line.text).bold(),
            Kind::Served => escape(&line.text).stylize(),
            Kind::Refused => escape(&line.text).dark_yellow(),
        }));
        lines.resize(lines.len().max(height), String::new().stylize());
        lines
    }
}

impl Screen {
    fn take() -> io::Result<Self> {
        tty::enable_raw_mode()?;
        execute!(io::stdout(), tty::EnterAlternateScreen, tty::DisableLineWrap, cursor::Hide)?;
        Ok(Self)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ =
            execute!(io::stdout(), cursor::Show, tty::EnableLineWrap, tty::LeaveAlternateScreen);
        let _ = tty::disable_raw_mode();
    }
}
