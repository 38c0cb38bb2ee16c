// Package atproto is Berth's client of the AT Protocol, on indigo: records and their attestations, identities,
// sessions, service tokens and rate limits. All that it reads is a stranger's, so each read is bounded, and an
// address from a record or a DID document is dialled only if it is public or belongs to the configured market.
package atproto

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/ipfs/go-cid"
	"github.com/multiformats/go-multihash"

	"github.com/berth/berth/components/atproto/xrpc"
)

// The limits of what is read.
const (
	// MaxBody bounds a request or an answer.
	MaxBody = xrpc.MaxBody
	// maxDepth bounds the nesting of a record.
	maxDepth = 32
)

// The errors that callers tell apart. Any other means that the answer is not known.
var (
	ErrNotFound = errors.New("there is no such record")
	// ErrInvalid marks a record that no retry makes acceptable.
	ErrInvalid = errors.New("invalid record")
)

// Invalid returns an error that is ErrInvalid.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: "+format, append([]any{ErrInvalid}, args...)...)
}

// URI is the at-uri of a record, with a DID as its authority.
type URI string

// NewURI names a record.
func NewURI(did, collection, key string) URI {
	return URI("at://" + did + "/" + collection + "/" + key)
}

// Repo returns the DID of the record's author.
func (u URI) Repo() string { return u.part(0) }

// Collection returns the record's NSID.
func (u URI) Collection() string { return u.part(1) }

// Key returns the record key.
func (u URI) Key() string { return u.part(2) }

func (u URI) part(i int) string {
	if parts := strings.Split(strings.TrimPrefix(string(u), "at://"), "/"); len(parts) == 3 {
		return parts[i]
	}
	return ""
}

// Check returns ErrInvalid unless the URI names one record by its author's DID.
func (u URI) Check() error {
	_, errURI := syntax.ParseATURI(string(u))
	_, errDID := syntax.ParseDID(u.Repo())
	if errURI != nil || errDID != nil || u.Key() == "" {
		return Invalid("%.100q is not of the form at://DID/COLLECTION/KEY", u)
	}
	return nil
}

// Ref is a strong reference: one version of a record.
type Ref struct {
	URI URI    `json:"uri"`
	CID string `json:"cid"`
}

// MarshalJSON adds the $type, which is hashed like any field.
func (r Ref) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]string{"$type": "com.atproto.repo.strongRef", "uri": string(r.URI), "cid": r.CID})
}

// Check returns ErrInvalid unless the reference is well formed and points into a collection.
func (r Ref) Check(collection string) error {
	if err := r.URI.Check(); err != nil {
		return err
	}
	if r.URI.Collection() != collection {
		return Invalid("%s is not in the collection %s", r.URI, collection)
	}
	if parsed, err := cid.Decode(r.CID); err != nil || parsed.Version() != 1 {
		return Invalid("%.100q is not a CID of version 1", r.CID)
	}
	return nil
}

// Value is a record as it was received. A signature covers fields that no struct of ours knows.
type Value map[string]any

// NewValue returns a struct's fields as a record of a type.
func NewValue(nsid string, fields any) (Value, error) {
	text, err := json.Marshal(fields)
	if err != nil {
		return nil, fmt.Errorf("encode a %s: %w", nsid, err)
	}
	var value Value
	if err := value.UnmarshalJSON(text); err != nil {
		return nil, err
	}
	value["$type"] = nsid
	return value, nil
}

// UnmarshalJSON reads bytes with or without padding.
func (v *Value) UnmarshalJSON(text []byte) error {
	var plain map[string]any
	if err := json.Unmarshal(text, &plain); err != nil || plain == nil {
		return Invalid("it is not a JSON object")
	}
	if err := unpad(plain, maxDepth); err != nil {
		return err
	}
	text, err := json.Marshal(plain)
	if err == nil {
		*v, err = atdata.UnmarshalJSON(text)
	}
	if err != nil {
		return Invalid("%w", err)
	}
	return nil
}

// unpad removes the padding of base64, which older peers write and indigo refuses.
func unpad(node any, depth int) error {
	if depth == 0 {
		return Invalid("it is nested more than %d deep", maxDepth)
	}
	children, _ := node.([]any)
	if object, ok := node.(map[string]any); ok {
		if text, ok := object["$bytes"].(string); ok {
			object["$bytes"] = strings.TrimRight(text, "=")
		}
		for _, child := range object {
			children = append(children, child)
		}
	}
	for _, child := range children {
		if err := unpad(child, depth-1); err != nil {
			return err
		}
	}
	return nil
}

// Type returns the record's $type.
func (v Value) Type() string {
	nsid, _ := v["$type"].(string)
	return nsid
}

// Decode fills a struct with the fields that it knows.
func (v Value) Decode(into any) error {
	text, err := json.Marshal(v)
	if err == nil {
		err = json.Unmarshal(text, into)
	}
	if err != nil {
		return Invalid("%w", err)
	}
	return nil
}

// CID returns the hash of the record's DAG-CBOR.
func (v Value) CID() (cid.Cid, error) {
	encoded, err := atdata.MarshalCBOR(v)
	if err != nil {
		return cid.Undef, Invalid("%w", err)
	}
	return cid.NewPrefixV1(cid.DagCBOR, multihash.SHA2_256).Sum(encoded)
}

// Record is a value with the place where it is stored.
type Record struct {
	URI   URI    `json:"uri"`
	CID   string `json:"cid"`
	Value Value  `json:"value"`
}

// Ref returns the reference to this version of the record.
func (r Record) Ref() Ref { return Ref{URI: r.URI, CID: r.CID} }
