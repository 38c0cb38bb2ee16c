//go:build linux

package main

import (
	"cmp"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path"
	"regexp"
	"strconv"
	"strings"
)

// renamed maps the constants that have moved to the names under which releases know their formats. An update compares formats
// by name, so under a new one a format would look migrated, and a rollback across a real migration would go unnoticed.
func renamed() map[string]string {
	return map[string]string{
		"appliance/internal/localmarkets.secretsVersion": "appliance/internal/network.secretsVersion",
		"appliance/internal/hostalloc.format":            "appliance/internal/claims.format",
		"appliance/internal/backup.archiveFormat":        "appliance/internal/backup.format",
		"appliance/internal/links.linkVersion":           "appliance/daemon.linkVersion",
	}
}

// formats reads the numbers of the stored formats from the source, so that no list of them can fall behind.
// They are the constants whose names end in "format" or "version", and the steps of each call to Migrate.
func formats(source fs.FS) (map[string]int, error) {
	found := map[string]int{}
	stamp := regexp.MustCompile(`(?i)(format|version)$`)
	visit := func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(source, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.ValueSpec:
				for i, value := range node.Values {
					if number, err := strconv.Atoi(literal(value)); err == nil && stamp.MatchString(node.Names[i].Name) {
						constant := path.Dir(name) + "." + node.Names[i].Name
						found[cmp.Or(renamed()[constant], constant)] = number
					}
				}
			case *ast.CallExpr:
				if method, ok := node.Fun.(*ast.SelectorExpr); !ok || method.Sel.Name != "Migrate" || len(node.Args) < 3 {
					continue
				}
				part, err := strconv.Unquote(literal(node.Args[1]))
				if err != nil || node.Ellipsis.IsValid() {
					return fmt.Errorf("%s: write Migrate's part as a string and list its steps one by one, so that they can be counted", name)
				}
				found["tables."+part] = len(node.Args) - 2
			}
		}
		return nil
	}
	for _, dir := range []string{"appliance", "components", "init"} {
		if err := fs.WalkDir(source, dir, visit); err != nil {
			return nil, fmt.Errorf("find the stored formats: %w", err)
		}
	}
	return found, nil
}

func literal(e ast.Expr) string {
	if value, ok := e.(*ast.BasicLit); ok {
		return value.Value
	}
	return ""
}
