package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"
	"golang.org/x/term"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
)

// say prints a line of the result.
func say(cmd *cobra.Command, format string, args ...any) error {
	_, err := fmt.Fprintf(cmd.OutOrStdout(), format+"\n", args...)
	return err
}

// printable keeps text that a tenant may have written from moving the terminal's cursor.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if r < ' ' || r >= 0x7f && r < 0xa0 {
			return ' '
		}
		return r
	}, text)
}

// A table is rows of cells that are printed in columns.
type table [][]string

func (t *table) add(cells ...string) { *t = append(*t, cells) }

func (t table) print(to io.Writer) error {
	columns := tabwriter.NewWriter(to, 0, 0, 3, ' ', 0)
	for _, row := range t {
		for i := range row {
			row[i] = printable(row[i])
		}
		fmt.Fprintln(columns, strings.TrimRight(strings.Join(row, "\t"), "\t"))
	}
	return columns.Flush()
}

func (t *table) addChecks(checks []api.Check) {
	for _, check := range checks {
		if check.OK {
			t.add(check.Name, "ok: "+check.Detail)
		} else {
			t.add(check.Name, "FAILED: "+check.Detail)
		}
	}
}

// failedChecks returns an error if any check failed.
func failedChecks(checks []api.Check) error {
	if failed := len(slices.DeleteFunc(slices.Clone(checks), func(check api.Check) bool { return check.OK })); failed > 0 {
		return fmt.Errorf("%d of the checks failed", failed)
	}
	return nil
}

// format is the value of --output.
type format string

func (f *format) String() string { return string(*f) }

func (*format) Type() string { return "json|yaml" }

func (f *format) Set(value string) error {
	if *f = format(strings.ToLower(value)); *f != "json" && *f != "yaml" {
		return errors.New("choose json or yaml")
	}
	return nil
}

func addOutput(cmd *cobra.Command) *format {
	f := new(format)
	cmd.Flags().VarP(f, "output", "o", "print the API's own object")
	_ = cmd.RegisterFlagCompletionFunc("output", cobra.FixedCompletions([]string{"json", "yaml"}, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	return f
}

// print writes object if a format was asked for, and otherwise the table.
func (f format) print(cmd *cobra.Command, object any, plain table) error {
	if f == "" {
		return plain.print(cmd.OutOrStdout())
	}
	text, err := json.MarshalIndent(object, "", "  ")
	if text = append(text, '\n'); err == nil && f == "yaml" {
		text, err = yaml.JSONToYAML(text)
	}
	if err == nil {
		_, err = cmd.OutOrStdout().Write(text)
	}
	return err
}

// duration is a flag that is written as in the configuration.
type duration time.Duration

func (d *duration) String() string {
	if *d == 0 {
		return "0"
	}
	return time.Duration(*d).String()
}

func (*duration) Type() string { return "duration" }

func (d *duration) Set(value string) error { return (*config.Duration)(d).UnmarshalText([]byte(value)) }

// A stepper shows progress, and never the same step twice running.
type stepper struct {
	cmd  *cobra.Command
	last string
}

func (s *stepper) show(step string) {
	if step != s.last {
		s.last = step
		s.cmd.PrintErrln(printable(step))
	}
}

// downloads shows a bar for each download on a terminal, and elsewhere a line.
type downloads struct {
	step string
	bar  *progressbar.ProgressBar
}

func (d *downloads) report(step string, done, total int64) {
	if step != d.step {
		d.finish()
		d.step = step
		if !term.IsTerminal(int(os.Stderr.Fd())) {
			fmt.Fprintln(os.Stderr, "fetching", step)
			return
		}
		if total == 0 {
			total = -1
		}
		d.bar = progressbar.DefaultBytes(total, "fetching "+step)
	}
	if d.bar != nil {
		_ = d.bar.Set64(done) // progress that cannot be shown is no reason to stop
	}
}

func (d *downloads) finish() {
	if d.bar != nil {
		_ = d.bar.Exit()
	}
	d.step, d.bar = "", nil
}
