// Docgen writes the references under docs/ from the code: the configuration's keys, the control API's kinds, and the commands.
// It runs in the repository's root, and keeps what a page has above its marker.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
)

const marker = "<!-- `make generate` writes the rest of this page from the code. -->\n"

func main() {
	check := flag.Bool("check", false, "write nothing, and fail if a page is out of date")
	berth := flag.String("berth", "bin/berth", "the built program")
	flag.Parse()
	err := errors.Join(
		update("docs/configuration.md", *check, writeKeys),
		update("docs/kinds.md", *check, writeKinds),
		update("docs/commands.md", *check, func(page *strings.Builder) error { return writeCommands(page, *berth, nil) }),
	)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func update(path string, check bool, write func(*strings.Builder) error) error {
	old, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	head, _, found := strings.Cut(string(old), marker)
	if !found {
		return fmt.Errorf("%s lacks the line %q", path, marker)
	}
	var page strings.Builder
	page.WriteString(head + marker)
	if err := write(&page); err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	switch {
	case page.String() == string(old):
		return nil
	case check:
		return fmt.Errorf("%s is out of date: run `make generate`", path)
	}
	return os.WriteFile(path, []byte(page.String()), 0o644)
}
