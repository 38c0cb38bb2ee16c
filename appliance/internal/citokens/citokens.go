//go:build linux

// Package citokens keeps the operator's tokens for the control API, each of which manages only the clusters that it has made.
package citokens

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/internal/refusal"
)

// Records is what tokens need of package records.
type Records interface {
	AddToken(ctx context.Context, t *records.Token, lifetime time.Duration) (secret string, err error)
	Token(ctx context.Context, gateway, secret string) (records.Token, error)
	Tokens(ctx context.Context, kind records.TokenKind, gateway, account string) ([]records.Token, error)
	RevokeToken(ctx context.Context, gateway, account, id string, revoke func(records.Token) error) error
}

// Service is safe for concurrent use.
type Service struct {
	Records Records
	// Objects reads without a cache.
	Objects     client.Reader
	Credentials interface {
		RevokeAll(context.Context, *api.Cluster) error
	}
	// CA is the control API's authority, in PEM.
	CA string

	mu sync.Mutex
	// making names each token's clusters that may not be stored yet.
	making map[string]sets.Set[string]
}

// Create returns a token whose holder reaches the control API at origin.
func (s *Service) Create(ctx context.Context, origin string, request api.TokenRequest) (api.Token, error) {
	lifetime, clusters, err := request.Terms()
	if err != nil {
		return api.Token{}, refusal.New(http.StatusBadRequest, "%v", err)
	}
	t := records.Token{Kind: records.CIToken, Name: request.Name, MaxClusters: clusters, LocalNodes: request.LocalNodes}
	secret, err := s.Records.AddToken(ctx, &t, lifetime)
	if errors.Is(err, records.ErrTooManyTokens) {
		err = refusal.New(http.StatusForbidden, "%v", err)
	}
	shown := t.Shown()
	shown.Token = tenant.Token{URL: origin, CA: s.CA, Secret: secret, ID: t.ID}.Encode()
	return shown, err
}

// List returns those that are valid.
func (s *Service) List(ctx context.Context) (shown []api.Token, err error) {
	found, err := s.Records.Tokens(ctx, records.CIToken, "", "")
	for _, t := range found {
		shown = append(shown, t.Shown())
	}
	return shown, err
}

// Revoke ends a token and the kubeconfigs of its clusters, which stay. It returns records.ErrNoToken for an unknown id.
func (s *Service) Revoke(ctx context.Context, id string) error {
	return s.Records.RevokeToken(ctx, "", "", id, func(records.Token) error { return s.revokeKubeconfigs(ctx, id) })
}

func (s *Service) revokeKubeconfigs(ctx context.Context, id string) error {
	clusters, err := s.clustersOf(ctx, id)
	for i := range clusters {
		err = errors.Join(err, s.Credentials.RevokeAll(ctx, &clusters[i]))
	}
	return err
}

func (s *Service) clustersOf(ctx context.Context, id string) ([]api.Cluster, error) {
	var list api.ClusterList
	if err := s.Objects.List(ctx, &list, client.InNamespace(api.OperatorNamespace), client.MatchingLabels{api.TokenLabel: id}); err != nil {
		return nil, fmt.Errorf("list the token's clusters: %w", err)
	}
	return list.Items, nil
}

// Reserve counts one more cluster as the token's until release is called, or refuses it.
func (s *Service) Reserve(ctx context.Context, token Grant, name string) (release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	clusters, err := s.clustersOf(ctx, token.ID)
	if err != nil {
		return nil, err
	}
	names := sets.New(name).Union(s.making[token.ID])
	for _, cluster := range clusters {
		names.Insert(cluster.Name)
	}
	switch {
	case s.making[token.ID].Has(name):
		return nil, refusal.New(http.StatusConflict, "cluster %s is being made already", name)
	case int64(names.Len()) > token.MaxClusters:
		return nil, refusal.New(http.StatusForbidden, "this token may have %d clusters at a time: delete one", token.MaxClusters)
	case s.making == nil:
		s.making = map[string]sets.Set[string]{}
	}
	s.making[token.ID] = sets.New(name).Union(s.making[token.ID])
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.making[token.ID].Delete(name).Len() == 0 {
			delete(s.making, token.ID)
		}
	}, nil
}
