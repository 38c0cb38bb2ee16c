// Package recipe decides what an ExternalSecret asks for: whether Berth supports it, when it is due, and what its Secret holds.
// It is given the vault to read, and has no other effect.
package recipe

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
)

// The one store.
const (
	StoreKind = "ClusterSecretStore"
	StoreName = "openbao"
)

// The values of creationPolicy and deletionPolicy.
const (
	Owner  = "Owner"
	Orphan = "Orphan"
	Merge  = "Merge"
	None   = "None"
	Retain = "Retain"
	Delete = "Delete"
)

const (
	maxSpec    = 64 << 10
	maxSources = 128
	maxKey     = 400

	defaultInterval = time.Hour
	minInterval     = 5 * time.Second
)

// ErrOtherStore reports an ExternalSecret that names a store which is not Berth's.
var ErrOtherStore = errors.New("Berth has one store: set spec.secretStoreRef to {kind: " + StoreKind + ", name: " + StoreName + "}")

// Recipe is the part of an ExternalSecret's spec that Berth supports.
type Recipe struct {
	SecretStoreRef  storeRef `json:"secretStoreRef"`
	RefreshPolicy   string   `json:"refreshPolicy"`
	RefreshInterval string   `json:"refreshInterval"`
	Target          target   `json:"target"`
	Data            []datum  `json:"data"`
	DataFrom        []batch  `json:"dataFrom"`
}

type storeRef struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
}

type target struct {
	Name           string     `json:"name"`
	CreationPolicy string     `json:"creationPolicy"`
	DeletionPolicy string     `json:"deletionPolicy"`
	Immutable      bool       `json:"immutable"`
	Template       *blueprint `json:"template"`
}

type blueprint struct {
	Type          string            `json:"type"`
	EngineVersion string            `json:"engineVersion"`
	MergePolicy   string            `json:"mergePolicy"`
	Metadata      Metadata          `json:"metadata"`
	Data          map[string]string `json:"data"`
}

// Metadata is an object's labels and annotations.
type Metadata struct {
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
}

type datum struct {
	SecretKey string    `json:"secretKey"`
	RemoteRef reference `json:"remoteRef"`
}

type reference struct {
	Key            string `json:"key"`
	Property       string `json:"property"`
	Version        string `json:"version"`
	MetadataPolicy string `json:"metadataPolicy"`
	Strategies     `json:",inline"`
}

// Strategies say how names and values from the vault are changed. The decoder needs it exported.
type Strategies struct {
	ConversionStrategy string `json:"conversionStrategy"`
	DecodingStrategy   string `json:"decodingStrategy"`
	NullBytePolicy     string `json:"nullBytePolicy"`
}

type batch struct {
	Extract *reference `json:"extract"`
	Find    *search    `json:"find"`
	Rewrite []rewrite  `json:"rewrite"`
}

type search struct {
	Path string `json:"path"`
	Name struct {
		Regexp string `json:"regexp"`
	} `json:"name"`
	Tags       map[string]string `json:"tags"`
	Strategies `json:",inline"`
}

type rewrite struct {
	Regexp struct {
		Source string `json:"source"`
		Target string `json:"target"`
	} `json:"regexp"`
}

// Parse reads the spec of the ExternalSecret with that name, and fills in the defaults.
func Parse(name string, spec map[string]any) (*Recipe, error) {
	if store, _ := spec["secretStoreRef"].(map[string]any); store["kind"] != StoreKind || store["name"] != StoreName {
		return nil, ErrOtherStore
	}
	if text, err := json.Marshal(spec); err != nil || len(text) > maxSpec {
		return nil, fmt.Errorf("a spec has at most %d KiB: split this ExternalSecret", maxSpec>>10)
	}
	var object struct {
		Spec Recipe `json:"spec"`
	}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(map[string]any{"spec": spec}, &object, true); err != nil {
		return nil, fmt.Errorf("Berth does not support this: %s; `kubectl explain externalsecret.spec --recursive` lists what it does",
			strings.TrimPrefix(err.Error(), "strict decoding error: "))
	}
	r, t := &object.Spec, &object.Spec.Target
	t.Name, t.CreationPolicy, t.DeletionPolicy = cmp.Or(t.Name, name), cmp.Or(t.CreationPolicy, Owner), cmp.Or(t.DeletionPolicy, Retain)
	if err := r.check(); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *Recipe) check() error {
	t := r.Target
	errs := []error{
		oneOf("refreshPolicy", r.RefreshPolicy, "Periodic", "OnChange", "CreatedOnce"),
		oneOf("creationPolicy", t.CreationPolicy, Owner, Orphan, Merge, None),
		oneOf("deletionPolicy", t.DeletionPolicy, Retain, Delete, Merge),
	}
	require := func(holds bool, format string, args ...any) {
		if !holds {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	interval, err := time.ParseDuration(cmp.Or(r.RefreshInterval, "0"))
	require(err == nil && interval >= 0, "refreshInterval %.40q is not a duration such as 1h or 30s", r.RefreshInterval)
	require(t.DeletionPolicy != Delete || t.CreationPolicy == Owner, "deletionPolicy Delete needs creationPolicy Owner, since it would delete a Secret that is not its own")
	require(t.DeletionPolicy != Merge || t.CreationPolicy != None, "deletionPolicy Merge has no Secret to change under creationPolicy None: choose Retain")
	sources := len(r.Data) + len(r.DataFrom)
	require(sources > 0 && sources <= maxSources, "data and dataFrom have %d entries together: give 1 to %d", sources, maxSources)
	if b := t.Template; b != nil {
		errs = append(errs, oneOf("engineVersion", b.EngineVersion, "v2"), oneOf("mergePolicy", b.MergePolicy, "Replace", Merge))
		// Whoever may write an ExternalSecret would get any account's token.
		mints := b.Type == string(core.SecretTypeServiceAccountToken) || b.Type == string(core.SecretTypeBootstrapToken)
		require(!mints, "a Secret of type %s is a credential of the cluster's: create it directly", b.Type)
	}
	for _, d := range r.Data {
		errs = append(errs, checkName(d.SecretKey), d.RemoteRef.check())
	}
	for _, b := range r.DataFrom {
		require((b.Extract == nil) != (b.Find == nil), "each entry of dataFrom needs either extract or find")
		require(len(b.Rewrite) <= maxRewrites, "an entry of dataFrom has at most %d rewrites", maxRewrites)
		if b.Extract != nil {
			errs = append(errs, b.Extract.check())
		} else if b.Find != nil {
			errs = append(errs, b.Find.Strategies.check(), checkKey(cmp.Or(vaultKey(b.Find.Path), "all")))
		}
	}
	return cmp.Or(errs...)
}

func (ref reference) check() error {
	return cmp.Or(checkKey(vaultKey(ref.Key)), oneOf("metadataPolicy", ref.MetadataPolicy, None), ref.Strategies.check())
}

func (s Strategies) check() error {
	return cmp.Or(oneOf("conversionStrategy", s.ConversionStrategy, "Default", "Unicode"),
		oneOf("decodingStrategy", s.DecodingStrategy, None, "Base64", "Base64URL", "Auto"), oneOf("nullBytePolicy", s.NullBytePolicy, "Ignore"))
}

func oneOf(field, value string, supported ...string) error {
	if value != "" && !slices.Contains(supported, value) {
		return fmt.Errorf("Berth does not support %s %.40q: choose from %s", field, value, strings.Join(supported, ", "))
	}
	return nil
}

// vaultKey takes a key with or without the mount's name, as External Secrets does.
func vaultKey(key string) string {
	key = strings.TrimPrefix(key, "/")
	if below, ok := strings.CutPrefix(key, "secret/"); ok {
		key = strings.TrimPrefix(below, "data/")
	}
	return strings.TrimSuffix(key, "/")
}

// checkKey keeps a key inside the mount.
func checkKey(key string) error {
	if key == "" || len(key) > maxKey || path.Clean("/"+key) != "/"+key {
		return fmt.Errorf("%.80q is not a key: give up to %d bytes such as team/database, with no segment that is empty, . or ..", key, maxKey)
	}
	return nil
}
