package recipe

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	core "k8s.io/api/core/v1"
)

// Content is what a Secret should hold.
type Content struct {
	Metadata
	// Type is empty unless the template gives one.
	Type core.SecretType
	Data map[string][]byte
	// Empty is true if the vault had none of the values. Then no template was run.
	Empty bool
}

// Build reads the vault. own is the ExternalSecret's metadata, which the Secret gets unless there is a template.
// No error quotes a value.
func (r *Recipe) Build(ctx context.Context, vault Vault, own Metadata) (Content, error) {
	read, err := r.gather(ctx, vault)
	if err != nil {
		return Content{}, err
	}
	if len(read.data) == 0 && r.Target.DeletionPolicy == Retain {
		return Content{}, errors.New("the vault has none of the values, so deletionPolicy Retain leaves the Secret as it is: write them with `bao kv put`")
	}
	content, b := Content{Data: read.data, Empty: len(read.data) == 0}, r.Target.Template
	if b == nil {
		content.Labels, content.Annotations = own.Labels, maps.Clone(own.Annotations)
		delete(content.Annotations, core.LastAppliedConfigAnnotation)
		return content, nil
	}
	if content.Type = core.SecretType(b.Type); content.Empty {
		return content, nil
	}
	e, out := newEngine(read.data), read
	if len(b.Data) > 0 && b.MergePolicy != Merge {
		out = newValues()
	}
	rendered, err := e.renderAll("data", b.Data)
	if err == nil {
		content.Labels, err = e.renderAll("metadata.labels", b.Metadata.Labels)
	}
	if err == nil {
		content.Annotations, err = e.renderAll("metadata.annotations", b.Metadata.Annotations)
	}
	if err != nil {
		return Content{}, err
	}
	for _, name := range slices.Sorted(maps.Keys(rendered)) {
		if err := out.set(name, []byte(rendered[name])); err != nil {
			return Content{}, fmt.Errorf("template: %w", err)
		}
	}
	content.Data = out.data
	return content, nil
}
