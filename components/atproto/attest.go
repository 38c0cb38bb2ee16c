package atproto

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/bluesky-social/indigo/atproto/atcrypto"
	"github.com/bluesky-social/indigo/atproto/atdata"
	"github.com/ipfs/go-cid"
	"github.com/mr-tron/base58"
)

const (
	// KeyBindingNSID is the collection in which an account names keys that sign for it.
	KeyBindingNSID = "com.publicdomainrelay.temp.badgeBlueKeys"

	signatureType = "network.attested.signature"
	// maxSignatures bounds the work, and the look-ups, that one record causes.
	maxSignatures = 8
)

// KeyBinding makes a key count for the account whose repo holds it.
type KeyBinding struct {
	KeyID     string `json:"keyId"`
	Challenge string `json:"challenge"`
	Service   string `json:"service"`
	CreatedAt string `json:"createdAt"`
}

// KeyBindingURI returns where an account binds a did:key.
func KeyBindingURI(did, key string) URI {
	sum := sha256.Sum256([]byte(did + ":" + key))
	name := base58.Encode(sum[:24])
	return NewURI(did, KeyBindingNSID, name[:min(len(name), 32)])
}

// Attestation returns the CID that ties a record, with what meta says about it, to a repo.
func Attestation(record, meta Value, repo string) (cid.Cid, error) {
	if record.Type() == "" || meta.Type() == "" {
		return cid.Undef, Invalid("a $type is missing")
	}
	meta, record = maps.Clone(meta), maps.Clone(record)
	delete(meta, "cid")
	delete(meta, "signature")
	meta["repository"] = repo
	delete(record, "signatures")
	record["$sig"] = map[string]any(meta)
	return record.CID()
}

// Sign appends a signature to a record that is to be stored in repo. issuer may be empty.
func Sign(record Value, key atcrypto.PrivateKey, repo, issuer string) error {
	public, err := key.PublicKey()
	if err != nil {
		return fmt.Errorf("sign a record: %w", err)
	}
	entry := map[string]any{"$type": signatureType, "key": public.DIDKey()}
	if issuer != "" {
		entry["issuer"] = issuer
	}
	attestation, err := Attestation(record, entry, repo)
	if err != nil {
		return err
	}
	signature, err := key.HashAndSign(attestation.Bytes())
	if err != nil {
		return fmt.Errorf("sign a record: %w", err)
	}
	entry["cid"], entry["signature"] = attestation.String(), atdata.Bytes(signature)
	earlier, _ := record["signatures"].([]any)
	record["signatures"] = append(slices.Clone(earlier), entry)
	return nil
}

// Signers returns the did:keys whose signatures hold for a record in repo, and ErrInvalid if there is none.
// It needs no network, and so says nothing about whose keys they are.
func Signers(record Value, repo string) (keys []string, err error) {
	entries, _ := record["signatures"].([]any)
	cause := errors.New("it has no signature")
	for _, item := range entries[:min(len(entries), maxSignatures)] {
		entry, _ := item.(map[string]any)
		if _, remote := entry["uri"]; entry == nil || remote {
			continue
		}
		if key, err := checkSignature(record, entry, repo); err != nil {
			cause = err
		} else if !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	if keys == nil {
		return nil, Invalid("%w", cause)
	}
	return keys, nil
}

func checkSignature(record, entry Value, repo string) (string, error) {
	attestation, err := Attestation(record, entry, repo)
	if err != nil {
		return "", err
	}
	if claimed, _ := entry["cid"].(string); claimed != attestation.String() {
		return "", fmt.Errorf("it was changed after it was signed, or was signed for another repo than %s", repo)
	}
	name, _ := entry["key"].(string)
	key, err := atcrypto.ParsePublicDIDKey(name)
	if err != nil {
		return "", fmt.Errorf("its key %.80q is not a secp256k1 or P-256 did:key", name)
	}
	signature, _ := entry["signature"].(atdata.Bytes)
	if key.HashAndVerify(attestation.Bytes(), signature) != nil {
		return "", fmt.Errorf("its signature is not one by %s", name)
	}
	return name, nil
}

// Verify returns nil if a record is signed by a key of the account whose repo it is in. What an entry calls
// its issuer does not count: anyone can name one.
func (n *Network) Verify(ctx context.Context, record Record) error {
	repo := record.URI.Repo()
	keys, err := Signers(record.Value, repo)
	if err != nil {
		return fmt.Errorf("%s: %w", record.URI, err)
	}
	owner, err := n.Identity(ctx, repo)
	if err != nil {
		return err
	}
	for _, method := range owner.Keys {
		if slices.Contains(keys, "did:key:"+method.PublicKeyMultibase) {
			return nil
		}
	}
	for _, key := range keys {
		uri := KeyBindingURI(repo, key)
		if _, known := n.bindings.Get(uri); known {
			return nil
		}
		var binding KeyBinding
		_, err := n.Read(ctx, uri, &binding)
		if err == nil && binding.KeyID == key && binding.Challenge == repo {
			n.bindings.Add(uri, nil, identityTTL)
			return nil
		} else if !Settled(err) {
			return err
		}
	}
	return Invalid("%s is signed by %s, which is not a key of %s", record.URI, keys[0], repo)
}
