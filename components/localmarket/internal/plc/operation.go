//go:build linux

package plc

import (
	"bytes"
	"crypto/sha256"
	"encoding/base32"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/bluesky-social/indigo/atproto/identity"
	"github.com/bluesky-social/indigo/atproto/syntax"
	"github.com/ipfs/go-cid"
	"github.com/multiformats/go-multihash"
)

const (
	// OperationType is the one kind of operation that the directory takes.
	OperationType = "plc_operation"
	// maxOperation is the method's limit on an operation in DAG-CBOR.
	maxOperation = 7500
)

// Operation states all of an identity, and is signed by a rotation key of the one before it.
type Operation struct {
	Type                string             `json:"type"`
	RotationKeys        []string           `json:"rotationKeys"`
	VerificationMethods map[string]string  `json:"verificationMethods"`
	AlsoKnownAs         []string           `json:"alsoKnownAs"`
	Services            map[string]Service `json:"services"`
	// Prev is the CID of the operation before, and nil in the first.
	Prev *string `json:"prev"`
	Sig  string  `json:"sig,omitempty"`
}

// Service is where something is served for an identity.
type Service struct {
	Type     string `json:"type"`
	Endpoint string `json:"endpoint"`
}

func (op Operation) cbor() ([]byte, error) {
	text, err := json.Marshal(op)
	if err != nil {
		return nil, err
	}
	data, err := atdata.UnmarshalJSON(text)
	if err != nil {
		return nil, err
	}
	return atdata.MarshalCBOR(data)
}

// Sign sets the operation's signature.
func (op *Operation) Sign(key atcrypto.PrivateKey) error {
	op.Sig = ""
	unsigned, err := op.cbor()
	if err != nil {
		return err
	}
	signature, err := key.HashAndSign(unsigned)
	op.Sig = base64.RawURLEncoding.EncodeToString(signature)
	return err
}

// DID returns the identity that the operation makes if it is the first.
func (op Operation) DID() (syntax.DID, error) {
	signed, err := op.cbor()
	sum := sha256.Sum256(signed)
	return syntax.DID("did:plc:" + strings.ToLower(base32.StdEncoding.EncodeToString(sum[:15]))), err
}

// CID returns what the next operation has as Prev.
func (op Operation) CID() (string, error) {
	signed, err := op.cbor()
	if err != nil {
		return "", err
	}
	id, err := cid.V1Builder{Codec: cid.DagCBOR, MhType: multihash.SHA2_256}.Sum(signed)
	return id.String(), err
}

// parse refuses unknown fields, which a signature would cover and an Operation would lose.
func parse(text []byte) (op Operation, err error) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&op)
	return op, err
}

// follows returns nil if op may come after last in the log of did. last is nil for an empty log.
func (op Operation) follows(did syntax.DID, last *Operation) error {
	if err := op.wellFormed(); err != nil {
		return err
	}
	if last == nil {
		if made, _ := op.DID(); op.Prev != nil || made != did {
			return fmt.Errorf("the operation is not the first of %s", did)
		}
		return op.signedBy(op.RotationKeys)
	}
	if head, _ := last.CID(); op.Prev == nil || *op.Prev != head {
		return fmt.Errorf("prev must be the newest operation, %s: this directory rewrites no history", head)
	}
	return op.signedBy(last.RotationKeys)
}

func (op Operation) wellFormed() error {
	switch signed, err := op.cbor(); {
	case err != nil:
		return err
	case len(signed) > maxOperation:
		return fmt.Errorf("an operation has at most %d bytes", maxOperation)
	case op.Type != OperationType:
		return errors.New("type must be " + OperationType)
	case len(op.RotationKeys) < 1 || len(op.RotationKeys) > 5:
		return errors.New("rotationKeys must hold 1 to 5 keys")
	}
	for _, key := range slices.AppendSeq(slices.Clone(op.RotationKeys), maps.Values(op.VerificationMethods)) {
		if _, err := atcrypto.ParsePublicDIDKey(key); err != nil {
			return fmt.Errorf("%.80q is not a did:key: %w", key, err)
		}
	}
	return nil
}

func (op Operation) signedBy(keys []string) error {
	signature, errSignature := base64.RawURLEncoding.Strict().DecodeString(op.Sig)
	op.Sig = ""
	unsigned, err := op.cbor()
	if err == nil && errSignature == nil && slices.ContainsFunc(keys, func(text string) bool {
		key, err := atcrypto.ParsePublicDIDKey(text)
		return err == nil && key.HashAndVerify(unsigned, signature) == nil
	}) {
		return nil
	}
	return errors.New("no rotation key has signed the operation")
}

func (op Operation) document(did syntax.DID) identity.DIDDocument {
	doc := identity.DIDDocument{DID: did, AlsoKnownAs: op.AlsoKnownAs}
	for _, name := range slices.Sorted(maps.Keys(op.VerificationMethods)) {
		doc.VerificationMethod = append(doc.VerificationMethod, identity.DocVerificationMethod{
			ID: did.String() + "#" + name, Type: "Multikey", Controller: did.String(),
			PublicKeyMultibase: strings.TrimPrefix(op.VerificationMethods[name], "did:key:"),
		})
	}
	for _, name := range slices.Sorted(maps.Keys(op.Services)) {
		service := op.Services[name]
		doc.Service = append(doc.Service, identity.DocService{ID: "#" + name, Type: service.Type, ServiceEndpoint: service.Endpoint})
	}
	return doc
}
