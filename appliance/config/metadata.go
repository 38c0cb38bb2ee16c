package config

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

// MetaData is what a seed says about the machine, apart from its user data.
type MetaData struct {
	InstanceID string
	// Hostname is used if the user data gives none.
	Hostname string
	// Keys are added to those of the user data.
	Keys []string
	// SeedFrom is a URL that holds the rest of the seed.
	SeedFrom string
	// Platform is cloud-init's name for the kind of seed. Empty means "nocloud".
	Platform string
	// Values are all that the file holds, which templates know as ds.meta_data.
	Values map[string]any
}

// ParseMetaData reads NoCloud's meta-data file.
func ParseMetaData(data []byte) (*MetaData, error) {
	root, err := yamltree.Parse(data, "")
	if err != nil {
		return nil, err
	}
	var file struct {
		InstanceID    string `json:"instance-id"`
		LocalHostname string `json:"local-hostname"`
		Hostname      string `json:"hostname"`
		SeedFrom      string `json:"seedfrom"`
	}
	decoder := yamltree.Decoder{Unknown: func(yamltree.Place, string, string) {}} // those are for templates
	if err := decoder.Decode(root, &file, ""); err != nil {
		return nil, err
	}
	values, _ := root.Plain().(map[string]any)
	return &MetaData{
		InstanceID: file.InstanceID,
		Hostname:   cmp.Or(file.LocalHostname, file.Hostname),
		Keys:       scalars(root.Get("public-keys")),
		SeedFrom:   file.SeedFrom,
		Values:     values,
	}, nil
}

// scalars returns every value at any depth, since public-keys is a text, a list or a map of either.
func scalars(node *yamltree.Node) (texts []string) {
	if node.Kind == yamltree.Scalar {
		return []string{node.Text}
	}
	for _, item := range node.Items {
		texts = append(texts, scalars(item)...)
	}
	for _, entry := range node.Entries {
		texts = append(texts, scalars(entry.Value)...)
	}
	return texts
}

// metaData adds what meta says. A platform writes it, not the operator, so its faults are only warnings.
func (in *reading) metaData(meta *MetaData) {
	if in.cfg.Hostname == "" {
		if err := in.cfg.setName(meta.Hostname); err != nil {
			in.warn(fmt.Sprintf("meta-data: the host name is ignored: %v", err))
		}
	}
	for line := range strings.Lines(strings.Join(meta.Keys, "\n")) {
		if err := in.addKey(line); err != nil {
			in.warn(fmt.Sprintf("meta-data: a key is ignored: %v", err))
		}
	}
	slices.Sort(in.cfg.SSHAuthorizedKeys)
	if meta.Values["network-interfaces"] != nil {
		in.warn("meta-data: network-interfaces is ignored: write a network-config instead")
	}
}

// variables returns cloud-init's instance data, as far as it has a meaning here.
func (m *MetaData) variables() map[string]any {
	platform := cmp.Or(m.Platform, "nocloud")
	label, _, _ := strings.Cut(m.Hostname, ".")
	v1 := map[string]any{
		"instance_id": m.InstanceID, "local_hostname": label, "public_ssh_keys": m.Keys,
		"platform": platform, "cloud_id": platform, "cloud_name": "unknown", "distro": "berth", "variant": "berth",
	}
	values := map[string]any{"instance_id": m.InstanceID, "local_hostname": m.Hostname}
	for key, value := range m.Values {
		values[key], values[strings.ReplaceAll(key, "-", "_")] = value, value
	}
	for _, key := range []string{"availability_zone", "region"} {
		v1[key], _ = values[key].(string)
	}
	variables := map[string]any{"v1": v1, "ds": map[string]any{"meta_data": values}}
	maps.Copy(variables, v1)
	return variables
}
