//go:build linux

package citokens

import (
	"context"
	"encoding/json"
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apiserver/pkg/authentication/authenticator"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/endpoints/request"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
)

const (
	userPrefix = "berth:token:"
	// grantKey is where a user's extras have the Grant. The control API lets nobody impersonate who is not its admin.
	grantKey = api.Group + "/grant"
)

// A Grant is what a token's holder may do.
type Grant struct {
	ID          string
	MaxClusters int64
	LocalNodes  int32
	ExpiresAt   time.Time
}

// Of returns the grant of a user who came with a token.
func Of(who user.Info) (token Grant, is bool) {
	if who == nil || len(who.GetExtra()[grantKey]) != 1 {
		return token, false
	}
	return token, json.Unmarshal([]byte(who.GetExtra()[grantKey][0]), &token) == nil
}

// In returns the grant of a request that came with a token.
func In(ctx context.Context) (Grant, bool) {
	who, _ := request.UserFrom(ctx)
	return Of(who)
}

// AuthenticateToken implements authenticator.Token.
func (s *Service) AuthenticateToken(ctx context.Context, bearer string) (*authenticator.Response, bool, error) {
	carried, err := tenant.ParseToken(bearer)
	if err != nil {
		return nil, false, nil //nolint:nilerr // it is none of ours
	}
	t, err := s.Records.Token(ctx, "", carried.Secret)
	// The console's cookies have no gateway either.
	if errors.Is(err, records.ErrNoToken) || err == nil && t.Kind != records.CIToken {
		return nil, false, nil
	} else if err != nil {
		return nil, false, err
	}
	grant, err := json.Marshal(Grant{t.ID, t.MaxClusters, t.LocalNodes, t.ExpiresAt})
	return &authenticator.Response{User: &user.DefaultInfo{Name: userPrefix + t.ID, Extra: map[string][]string{grantKey: {string(grant)}}}}, err == nil, err
}

// Allows reports whether a request is a token's, and one that it may make. Package admission checks what it writes.
func (s *Service) Allows(ctx context.Context, a authorizer.Attributes) (bool, error) {
	token, is := Of(a.GetUser())
	if !is {
		return false, nil
	}
	route, isRoute := strings.CutPrefix(a.GetPath(), api.RoutePrefix+"/")
	switch verb := a.GetVerb(); {
	case isRoute && path.Clean(route) == route:
		if inside, found := strings.CutPrefix(route, "namespaces/"+api.OperatorNamespace+"/clusters/"); found {
			name, rest, _ := strings.Cut(inside, "/")
			first, _, _ := strings.Cut(rest, "/")
			if slices.Contains([]string{"credentials", "images", "logs", "backup", "sleep", "volumes"}, first) {
				return s.owns(ctx, token, name, false)
			}
		}
		return route == "kubernetes" && verb == "get" || route == "clusters" && verb == "post", nil
	case !a.IsResourceRequest() || a.GetAPIGroup() != api.Group || a.GetSubresource() != "":
	case a.GetResource() == "clusters" && verb == "list":
		wanted, err := a.GetLabelSelector()
		id, _ := labels.NewSelector().Add(wanted...).RequiresExactMatch(api.TokenLabel)
		return err == nil && id == token.ID, nil
	case a.GetNamespace() != api.OperatorNamespace:
	case a.GetResource() == "clusters" && slices.Contains([]string{"get", "patch", "update", "delete"}, verb):
		return s.owns(ctx, token, a.GetName(), verb == "get")
	case a.GetResource() == "nodeclaims" && verb == "list":
		wanted, _ := a.GetFieldSelector() // one that does not parse names no cluster
		for _, r := range wanted {
			if r.Field == "spec.clusterRef.name" && r.Operator != selection.NotEquals {
				return s.owns(ctx, token, r.Value, false)
			}
		}
	}
	return false, nil
}

// owns answers ifMissing for a cluster that does not exist, so that a token can see one of its own go.
func (s *Service) owns(ctx context.Context, token Grant, name string, ifMissing bool) (bool, error) {
	if api.CheckName(name) != nil {
		return false, nil //nolint:nilerr // no cluster has it
	}
	cluster := new(api.Cluster)
	err := s.Objects.Get(ctx, client.ObjectKey{Namespace: api.OperatorNamespace, Name: name}, cluster)
	if apierrors.IsNotFound(err) {
		return ifMissing, nil
	}
	return err == nil && cluster.Labels[api.TokenLabel] == token.ID, err
}
