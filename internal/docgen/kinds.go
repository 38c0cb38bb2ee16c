package main

import (
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	crd "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/appliance/api"
)

func writeKinds(page *strings.Builder) error {
	paths, _ := fs.Glob(api.Definitions(), "crds/*.yaml") // the pattern is well formed
	for _, path := range paths {
		text, err := fs.ReadFile(api.Definitions(), path)
		if err != nil {
			return err
		}
		var definition crd.CustomResourceDefinition
		if err := yaml.Unmarshal(text, &definition); err != nil {
			return fmt.Errorf("read %s: %w", path, err)
		}
		schema := *definition.Spec.Versions[0].Schema.OpenAPIV3Schema
		fmt.Fprintf(page, "\n## %s\n\n%s\n\n", definition.Spec.Names.Kind, schema.Description)
		maps.DeleteFunc(schema.Properties, func(name string, _ crd.JSONSchemaProps) bool { return name != "spec" && name != "status" })
		listFields(page, 0, schema)
	}
	return nil
}

func listFields(page *strings.Builder, depth int, object crd.JSONSchemaProps) {
	for _, name := range slices.Sorted(maps.Keys(object.Properties)) {
		field := object.Properties[name]
		facts, comment := []string{field.Type}, field.Description
		if field.Items != nil {
			field = *field.Items.Schema
			facts[0] = "list of " + field.Type + "s"
		}
		if slices.Contains(object.Required, name) {
			facts = append(facts, "required")
		}
		if field.Default != nil && field.Type != "object" {
			facts = append(facts, "default `"+strings.Trim(string(field.Default.Raw), `"`)+"`")
		}
		if field.Enum != nil {
			var values []string
			for _, value := range field.Enum {
				values = append(values, "`"+strings.Trim(string(value.Raw), `"`)+"`")
			}
			facts = append(facts, "one of "+strings.Join(values, " "))
		}
		// A field without a comment has its type's, which begins with another name.
		if first, _, _ := strings.Cut(comment, " "); !strings.HasSuffix(strings.ToLower(first), strings.ToLower(name)) {
			comment = ""
		}
		bullet(page, depth, sentence(name, strings.Join(facts, ", "), comment))
		if name != "conditions" {
			listFields(page, depth+1, field)
		}
	}
}
