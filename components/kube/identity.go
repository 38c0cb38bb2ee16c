// Package kube holds all that is particular to upstream Kubernetes: a cluster's keys and files, its members'
// flags, the objects that Berth puts into it, and the questions that Berth asks of it.
package kube

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/berth/berth/components/pki"
)

const identityFormat = 1

// OwnersGroup is cluster-admin in every cluster. The certificate of an admin's kubeconfig carries it.
const OwnersGroup = "socialweb.computer:cluster-owners"

// These groups have Kubernetes' ClusterRoles edit and view in every cluster.
const (
	EditorsGroup = "socialweb.computer:cluster-editors"
	ViewersGroup = "socialweb.computer:cluster-viewers"
)

// Identity is the keys that make a cluster itself. As JSON it is the bundle in the vault.
type Identity struct {
	Format int `json:"format"`
	// Instance binds the bundle, so that no other cluster takes it for its own.
	Instance string `json:"instance"`
	// ServerCA signs the front and the members as servers. No member has its key.
	ServerCA *pki.Pair `json:"serverCA"`
	// UserCA signs kubeconfigs. No member has its key, or even trusts it: only the front does.
	UserCA *pki.Pair `json:"userCA"`
	// ClientCA signs the members as clients, and whatever the controller-manager approves.
	ClientCA *pki.Pair `json:"clientCA"`
	// FrontProxyCA signs those who may tell the apiserver who a user is. No member has its key.
	FrontProxyCA *pki.Pair `json:"frontProxyCA"`
	// ServiceAccount holds the key that signs tokens. Its certificate only carries the public half.
	ServiceAccount *pki.Pair `json:"serviceAccount"`
	// SecretsKey encrypts Secrets in the store.
	SecretsKey []byte `json:"secretsKey"`
}

// MintIdentity returns the bundle of a new cluster.
func MintIdentity(instance string) ([]byte, error) {
	id := Identity{Format: identityFormat, Instance: instance, SecretsKey: make([]byte, 32)}
	rand.Read(id.SecretsKey)
	for name, pair := range id.pairs() {
		var err error
		if *pair, err = pki.NewCA("berth-" + name + "@" + instance); err != nil {
			return nil, err
		}
	}
	return json.Marshal(id)
}

// ParseIdentity reads a bundle, and refuses one that is incomplete, newer, or another cluster's.
func ParseIdentity(bundle []byte, instance string) (*Identity, error) {
	var id Identity
	err := json.Unmarshal(bundle, &id)
	switch {
	case id.Format > identityFormat:
		return nil, fmt.Errorf("the identity bundle has format %d and this Berth knows formats up to %d: run the newer Berth that wrote it", id.Format, identityFormat)
	case err != nil:
		return nil, fmt.Errorf("read the identity bundle: %w", err)
	case id.Instance != instance:
		return nil, fmt.Errorf("the identity bundle belongs to instance %s, not %s", id.Instance, instance)
	case len(id.SecretsKey) != 32:
		return nil, errors.New("the identity bundle lacks the key for Secrets")
	}
	for name, pair := range id.pairs() {
		if *pair == nil {
			return nil, fmt.Errorf("the identity bundle lacks %s", name)
		}
	}
	return &id, nil
}

func (id *Identity) pairs() map[string]**pki.Pair {
	return map[string]**pki.Pair{
		"server-ca": &id.ServerCA, "user-ca": &id.UserCA, "client-ca": &id.ClientCA,
		"front-proxy-ca": &id.FrontProxyCA, "service-account": &id.ServiceAccount,
	}
}

// SignedToken reports whether a ServiceAccount token is this cluster's and has not expired.
// Only the apiserver knows whether its account still exists.
func (id *Identity) SignedToken(token string, now time.Time) bool {
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.ES256})
	var claims jwt.Claims
	return err == nil && parsed.Claims(&id.ServiceAccount.Key.PublicKey, &claims) == nil && claims.Validate(jwt.Expected{Time: now}) == nil
}

// Rebound returns the bundle with the same keys for another instance, as a restored cluster is.
func (id *Identity) Rebound(instance string) ([]byte, error) {
	other := *id
	other.Instance = instance
	return json.Marshal(other)
}
