package recipe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"regexp/syntax"
	"slices"
	"strconv"
	"strings"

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
	read, err := r.readValues(ctx, vault)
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

// The limits of one refresh.
const (
	maxReads     = 256
	maxReadBytes = 8 << 20
	maxRewrites  = 8
	maxPattern   = 256
	maxProgram   = 1000
)

// Vault is a KV version 2 mount.
type Vault interface {
	// Read returns a version of a secret, or with 0 the newest, and its custom metadata. data is nil if there is none.
	Read(ctx context.Context, key string, version int) (data, metadata map[string]any, err error)
	// List returns the names in a folder, which is empty or ends in a slash. So do the names of folders.
	List(ctx context.Context, folder string) ([]string, error)
}

// errMissing marks a whole secret that is gone, which is what the deletionPolicy is about. A missing property is more
// likely a slip, so it is an error under every policy, as in External Secrets.
var errMissing = errors.New("is not in the vault")

type version struct {
	key    string
	number int
}

type entry struct{ data, tags map[string]any }

// A reader reads each secret once, so that a user and their password are of one version.
type reader struct {
	vault        Vault
	entries      map[version]entry
	reads, bytes int
}

func (rd *reader) count() error {
	if rd.reads++; rd.reads > maxReads || rd.bytes > maxReadBytes {
		return fmt.Errorf("one refresh reads at most %d secrets and folders, and %d MiB: split this ExternalSecret, or give find a narrower path", maxReads, maxReadBytes>>20)
	}
	return nil
}

func (rd *reader) read(ctx context.Context, v version) (e entry, err error) {
	e, known := rd.entries[v]
	if !known {
		if err := rd.count(); err != nil {
			return e, err
		}
		if e.data, e.tags, err = rd.vault.Read(ctx, v.key, v.number); err != nil {
			return e, fmt.Errorf("read %q: %w", v.key, err)
		}
		rd.entries[v], rd.bytes = e, rd.bytes+len(text(e.data))
	}
	if e.data == nil {
		return e, fmt.Errorf("%q %w: write it with `bao kv put`", "secret/"+v.key, errMissing)
	}
	return e, nil
}

// value returns what a reference names: a whole secret, or a property of it.
func (rd *reader) value(ctx context.Context, ref reference) (any, error) {
	number, err := strconv.ParseUint(cmp.Or(ref.Version, "0"), 10, 31)
	if err != nil {
		return nil, fmt.Errorf("version %.40q is not a number", ref.Version)
	}
	e, err := rd.read(ctx, version{vaultKey(ref.Key), int(number)})
	if err != nil || ref.Property == "" {
		return e.data, err
	}
	value, found := property(e.data, ref.Property)
	if !found {
		return nil, fmt.Errorf("the property %.80q of %q is not in the vault: write it with `bao kv patch`, or correct its name", ref.Property, ref.Key)
	}
	return value, nil
}

func (rd *reader) extract(ctx context.Context, ref reference) (map[string]any, error) {
	value, err := rd.value(ctx, ref)
	if err != nil {
		return nil, err
	}
	object, ok := structured(value).(map[string]any)
	if !ok {
		return nil, fmt.Errorf("the property %.80q of %q is not a JSON object: list it under data, not dataFrom", ref.Property, ref.Key)
	}
	return object, nil
}

func (rd *reader) find(ctx context.Context, s *search) (map[string]any, error) {
	pattern, err := compile(s.Name.Regexp)
	if err != nil {
		return nil, err
	}
	found := map[string]any{}
	for folders := []string{strings.TrimPrefix(vaultKey(s.Path)+"/", "/")}; len(folders) > 0; folders = folders[1:] {
		if err := rd.count(); err != nil {
			return nil, err
		}
		names, err := rd.vault.List(ctx, folders[0])
		if err != nil {
			return nil, fmt.Errorf("list %q: %w", folders[0], err)
		}
		for _, name := range names {
			switch key := folders[0] + name; {
			case ctx.Err() != nil:
				return nil, ctx.Err()
			case strings.HasSuffix(key, "/"):
				folders = append(folders, key)
			case pattern.MatchString(key):
				if e, err := rd.read(ctx, version{key: key}); err == nil && tagged(e.tags, s.Tags) {
					found[key] = e.data
				} else if err != nil && !errors.Is(err, errMissing) {
					return nil, err
				}
			}
		}
	}
	return found, nil
}

func tagged(has map[string]any, wanted map[string]string) bool {
	for name, value := range wanted {
		if has[name] != value {
			return false
		}
	}
	return true
}

func compile(pattern string) (*regexp.Regexp, error) {
	if len(pattern) > maxPattern {
		return nil, fmt.Errorf("a regular expression has at most %d bytes", maxPattern)
	}
	parsed, err := syntax.Parse(pattern, syntax.Perl)
	if err != nil {
		return nil, err
	}
	// Matching takes as long as the program is, and a short pattern with counted repeats has a long one.
	if program, err := syntax.Compile(parsed.Simplify()); err != nil || len(program.Inst) > maxProgram {
		return nil, fmt.Errorf("a regular expression has at most %d steps with its repeats written out: use * or + for a long {n,m}", maxProgram)
	}
	return regexp.Compile(pattern)
}

// readValues returns the values by their names in the Secret. Those of data replace those of dataFrom.
func (r *Recipe) readValues(ctx context.Context, vault Vault) (*values, error) {
	rd, all := &reader{vault: vault, entries: map[version]entry{}}, newValues()
	tolerated := func(err error) bool { return errors.Is(err, errMissing) && r.Target.DeletionPolicy != Retain }
	for i, b := range r.DataFrom {
		if err := b.addTo(ctx, all, rd); err != nil && !tolerated(err) {
			return nil, fmt.Errorf("dataFrom[%d]: %w", i, err)
		}
	}
	for i, d := range r.Data {
		value, err := rd.value(ctx, d.RemoteRef)
		if err == nil {
			err = all.decode(d.SecretKey, value, d.RemoteRef.DecodingStrategy)
		}
		if err != nil && !tolerated(err) {
			return nil, fmt.Errorf("data[%d]: %w", i, err)
		}
	}
	return all, nil
}

func (b batch) addTo(ctx context.Context, all *values, rd *reader) (err error) {
	var found map[string]any
	var how Strategies
	if b.Extract != nil {
		how = b.Extract.Strategies
		found, err = rd.extract(ctx, *b.Extract)
	} else {
		how = b.Find.Strategies
		found, err = rd.find(ctx, b.Find)
	}
	if err != nil {
		return err
	}
	rename, err := renamer(b.Rewrite, how.ConversionStrategy)
	if err != nil {
		return err
	}
	origins := map[string]string{}
	for _, origin := range slices.Sorted(maps.Keys(found)) {
		name := rename(origin)
		if other, taken := origins[name]; taken {
			return fmt.Errorf("%.80q and %.80q would both be named %.80q: tell them apart with rewrite or conversionStrategy", other, origin, name)
		}
		origins[name] = origin
		if err := cmp.Or(ctx.Err(), all.decode(name, found[origin], how.DecodingStrategy)); err != nil {
			return err
		}
	}
	return nil
}
