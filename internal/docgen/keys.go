package main

import (
	"encoding"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"strings"

	"github.com/berth/berth/appliance/config"
)

// comments holds the comments of struct fields, by package.Type.Field.
type comments map[string]string

func (c comments) read(dir string) error {
	paths, _ := filepath.Glob(dir + "/*.go") // the pattern is well formed
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok {
				c.add(file.Name.Name+"."+spec.Name.Name, spec.Type)
			}
		}
	}
	return nil
}

func (c comments) add(name string, definition ast.Expr) {
	if fields, ok := definition.(*ast.StructType); ok {
		for _, field := range fields.Fields.List {
			for _, ident := range field.Names {
				c[name+"."+ident.Name], _, _ = strings.Cut(field.Doc.Text(), "\n+") // markers for the CRDs follow
			}
		}
	}
}

// A key is one setting, with those below it.
type key struct {
	name, facts, comment string
	below                []key
}

// keys describes the fields of a struct that holds their defaults.
func (c comments) keys(defaults reflect.Value) (all []key, err error) {
	for field, value := range defaults.Fields() {
		k := key{comment: c[defaults.Type().String()+"."+field.Name]}
		k.name, _, _ = strings.Cut(field.Tag.Get("json"), ",")
		if value.Kind() == reflect.Slice {
			k.facts = "a list"
		}
		if value.Kind() == reflect.Slice || value.Kind() == reflect.Pointer {
			value = reflect.Zero(value.Type().Elem())
		}
		if _, isText := value.Interface().(encoding.TextMarshaler); value.Kind() == reflect.Struct && !isText {
			if k.below, err = c.keys(value); err != nil {
				return nil, err
			}
		} else if !value.IsZero() {
			k.facts = "default `" + asWritten(value.Interface()) + "`"
		}
		switch {
		case field.Anonymous:
			all = append(all, k.below...)
		case !strings.HasPrefix(k.comment, field.Name+" "):
			return nil, fmt.Errorf("%s.%s needs a comment that begins with its name", defaults.Type(), field.Name)
		default:
			all = append(all, k)
		}
	}
	return all, nil
}

func asWritten(value any) string {
	marshaler, ok := value.(encoding.TextMarshaler)
	if !ok {
		return fmt.Sprint(value)
	}
	text, _ := marshaler.MarshalText() // no value of the schema fails
	return strings.NewReplacer("h0m0s", "h", "m0s", "m").Replace(string(text))
}

func writeKeys(page *strings.Builder) error {
	c := comments{}
	if err := errors.Join(c.read("appliance/config"), c.read("appliance/api")); err != nil {
		return err
	}
	all, err := c.keys(reflect.ValueOf(*config.Default()))
	page.WriteString("\n")
	for _, k := range all {
		if k.below == nil {
			k.list(page, 0)
		}
	}
	for _, k := range all {
		if k.below != nil {
			fmt.Fprintf(page, "\n### %s\n\n%s\n\n", k.name, sentence(k.name, k.facts, k.comment))
			for _, below := range k.below {
				below.list(page, 0)
			}
		}
	}
	return err
}

func (k key) list(page *strings.Builder, depth int) {
	bullet(page, depth, sentence(k.name, k.facts, k.comment))
	for _, below := range k.below {
		below.list(page, depth+1)
	}
}
