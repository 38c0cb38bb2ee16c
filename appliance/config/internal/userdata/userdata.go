// Package userdata unpacks cloud-init's forms of user data into one cloud-config.
package userdata

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"fmt"
	"io"
	"net/textproto"
	"net/url"
	"strings"

	"github.com/berth/berth/appliance/config/internal/yamltree"
)

const (
	// MaxSize is the most that user data may hold, with every part unpacked, fetched and rendered.
	MaxSize  = 16 << 20
	maxDepth = 10
	maxParts = 256
	// maxLayers bounds the bytes of all layers together, since padding that one layer drops no longer counts as size.
	maxLayers = 4 * MaxSize
)

// ErrTooLarge is for anything past MaxSize.
var ErrTooLarge = fmt.Errorf("the configuration is larger than %d MiB unpacked: remove what Berth does not act on", MaxSize>>20)

// Options supply what the data itself does not hold.
type Options struct {
	// Fetch gets an included URL. If it is nil, an include is an error.
	Fetch func(address string) ([]byte, error)
	// Variables is called for each template.
	Variables func() map[string]any
	Warn      func(message string)
}

// A part is a piece of user data, with the headers that its container gave it.
type part struct {
	name   string // for messages; empty for the whole
	header textproto.MIMEHeader
	form   form
	data   []byte
	depth  int
}

func (p part) at() yamltree.Place { return yamltree.Place{Part: p.name} }

// holding returns the part that was packed in p.
func (p part) holding(data []byte) part {
	p.form, p.data = unmarked, data
	p.depth++
	return p
}

// child returns one of several parts of p.
func (p part) child(name string, header textproto.MIMEHeader, data []byte) part {
	return part{name: strings.TrimPrefix(p.name+", "+name, ", "), header: header, data: data, depth: p.depth + 1}
}

type unpacker struct {
	Options
	merged *yamltree.Node
	bare   bool
	size   int
	parts  int
	layers int
	// operations counts those of JSON patches.
	operations int

	parser   yamltree.Parser
	renderer renderer
}

// Unpack returns the merged cloud-config of all parts. If the data is one YAML document without
// cloud-init's header, that document is returned, and bare is true.
func Unpack(data []byte, options Options) (root *yamltree.Node, bare bool, err error) {
	u := unpacker{Options: options, merged: &yamltree.Node{Kind: yamltree.Map}}
	defer u.renderer.close()
	if err := u.grow(len(data)); err != nil {
		return nil, false, err
	}
	err = u.unpack(part{data: data})
	return u.merged, u.bare, err
}

func (u *unpacker) grow(by int) error {
	if u.size += by; u.size > MaxSize {
		return ErrTooLarge
	}
	return nil
}

func (u *unpacker) unpack(p part) error {
	if p.depth > maxDepth {
		return p.at().Errorf("user data is nested more than %d deep: does a file include itself?", maxDepth)
	}
	if u.parts++; u.parts > maxParts {
		return fmt.Errorf("user data has more than %d parts: join some of them", maxParts)
	}
	if u.layers += len(p.data); u.layers > maxLayers {
		return fmt.Errorf("the layers of the user data hold more than %d MiB together: pack it fewer times", maxLayers>>20)
	}
	if isGzip(p.data) {
		return u.gunzip(p)
	}
	if p.data = yamltree.Text(p.data); len(bytes.TrimSpace(p.data)) == 0 {
		return nil
	}
	// A first line outranks a declared type, which tools often get wrong. A template's is that of its result.
	if marked := formOf(p.data); marked != unmarked && p.form != foreign && (p.form != template || marked != cloudConfig) {
		p.form = marked
	}
	switch p.form {
	case cloudConfig:
		return u.mergePart(p)
	case jsonPatch:
		return u.patch(p)
	case mimeMessage:
		return u.message(p)
	case archive:
		return u.archive(p)
	case include:
		return u.include(p)
	case template:
		return u.template(p)
	case script:
		u.Warn(p.at().Say("a script is ignored: Berth runs no code from user data"))
	case foreign:
		u.Warn(p.at().Say("a part of type %.64q is ignored", p.header.Get("Content-Type")))
	case unmarked:
		return u.unmarked(p)
	}
	return nil
}

func (u *unpacker) unmarked(p part) (err error) {
	if data, err := DecodeBase64(p.data); err == nil && (isGzip(data) || formOf(yamltree.Text(data)) != unmarked) {
		u.size -= len(p.data) - len(data)
		return u.unpack(p.holding(data))
	}
	if p.name != "" {
		u.Warn(p.at().Say(`this part is ignored: start it with the line "#cloud-config" if it is one`))
		return nil
	}
	u.bare = true
	u.merged, err = u.parser.Parse(p.data, "")
	return err
}

// DecodeBase64 takes text with any line breaks, and with or without padding.
func DecodeBase64(text []byte) ([]byte, error) {
	return base64.RawStdEncoding.AppendDecode(nil, bytes.TrimRight(bytes.Join(bytes.Fields(text), nil), "="))
}

func isGzip(data []byte) bool { return bytes.HasPrefix(data, []byte{0x1f, 0x8b}) }

func (u *unpacker) gunzip(p part) error {
	var data []byte
	reader, err := gzip.NewReader(bytes.NewReader(p.data))
	if err == nil {
		data, err = io.ReadAll(io.LimitReader(reader, MaxSize+1))
	}
	if err != nil {
		return p.at().Errorf("the gzip data is damaged or cut short: %w", err)
	}
	if err := u.grow(len(data) - len(p.data)); err != nil {
		return err
	}
	p.data = data
	p.depth++
	return u.unpack(p)
}

// include reads a list of URLs. There is no cache, so #include-once is #include.
func (u *unpacker) include(p part) error {
	at := p.at()
	for line := range strings.Lines(string(p.data)) {
		at.Line++
		words := strings.Fields(line)
		if len(words) > 0 && strings.HasPrefix(strings.ToLower(words[0]), "#include") {
			words = words[1:]
		}
		if len(words) == 0 || strings.HasPrefix(words[0], "#") {
			continue
		}
		if u.Fetch == nil {
			return at.Errorf("an #include is followed only in a file or a seed: send its content instead")
		}
		address := strings.Join(words, " ")
		data, err := u.Fetch(address)
		if err == nil {
			err = u.grow(len(data))
		}
		if err != nil {
			return at.Errorf("#include: %w", err)
		}
		if err := u.unpack(part{name: Redact(address), data: data, depth: p.depth + 1}); err != nil {
			return err
		}
	}
	return nil
}

// Redact returns a URL without its user, password and query, any of which may be a secret.
func Redact(address string) string {
	u, err := url.Parse(address)
	if err != nil || u.Opaque != "" {
		return "a malformed URL"
	}
	return (&url.URL{Scheme: u.Scheme, Host: u.Host, Path: u.Path}).String()
}
