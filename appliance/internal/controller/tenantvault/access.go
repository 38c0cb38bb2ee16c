//go:build linux

package tenantvault

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	authentication "k8s.io/api/authentication/v1"
	authorization "k8s.io/api/authorization/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/internal/refusal"
)

const (
	// resource is what a Role names to give access to the vault. No object has that kind.
	resource      = "vaultsecrets"
	reviewTimeout = 15 * time.Second
)

// admit lets the cluster's own RBAC decide about anyone but an admin. It reports whether the request goes on to the vault, and
// has answered it otherwise.
func admit(w http.ResponseWriter, r *http.Request, cluster kubernetes.Interface, caller apiproxy.VaultCaller) bool {
	if caller.Admin {
		return true
	}
	ctx, cancel := context.WithTimeout(r.Context(), reviewTimeout)
	defer cancel()
	who, err := identify(ctx, cluster, caller)
	if err == nil && caller.Token != "" && slices.Contains([]string{apiproxy.VaultLoginPath, "/v1/auth/token/lookup-self"}, r.URL.Path) {
		describeToken(w, caller.Token, who.Username)
		return false
	}
	if verb, key, inMount := server.Access(r); err == nil && inMount {
		err = authorize(ctx, cluster, who, verb, key)
	}
	if refused := refusal.As(err); refused != nil {
		server.Refuse(w, refused.Status, refused.Message)
	} else if err != nil {
		server.Refuse(w, http.StatusServiceUnavailable, "the cluster cannot say who may use the vault: try again")
	}
	return err == nil
}

func identify(ctx context.Context, cluster kubernetes.Interface, caller apiproxy.VaultCaller) (authentication.UserInfo, error) {
	if caller.Token == "" {
		return authentication.UserInfo{Username: caller.User, Groups: append(slices.Clone(caller.Groups), user.AllAuthenticated)}, nil
	}
	review, err := cluster.AuthenticationV1().TokenReviews().Create(ctx, &authentication.TokenReview{Spec: authentication.TokenReviewSpec{Token: caller.Token}}, metav1.CreateOptions{})
	if err != nil {
		return authentication.UserInfo{}, err
	} else if !review.Status.Authenticated {
		return authentication.UserInfo{}, refusal.New(http.StatusForbidden, "this token is for another audience than the cluster, or its ServiceAccount or its pod is gone")
	}
	return review.Status.User, nil
}

// authorize takes a key's first folder for a namespace, so a Role opens that folder and a ClusterRole the whole vault.
func authorize(ctx context.Context, cluster kubernetes.Interface, who authentication.UserInfo, verb, key string) error {
	attributes := &authorization.ResourceAttributes{Group: api.Group, Resource: resource, Verb: verb, Name: key}
	if folder, _, found := strings.Cut(key, "/"); found {
		attributes.Namespace = folder
	}
	review, err := cluster.AuthorizationV1().SubjectAccessReviews().Create(ctx, &authorization.SubjectAccessReview{
		Spec: authorization.SubjectAccessReviewSpec{User: who.Username, Groups: who.Groups, UID: who.UID, ResourceAttributes: attributes},
	}, metav1.CreateOptions{})
	if err == nil && !review.Status.Allowed {
		err = refusal.New(http.StatusForbidden, "permission denied: %s may not %s %.200q; bind it to a Role for %s.%s in the namespace that is the key's first folder",
			who.Username, verb, key, resource, api.Group)
	}
	return err
}

// describeToken answers a login, and the question that clients ask after one. The ServiceAccount's token is the vault's too, so
// it ends when that does.
func describeToken(w http.ResponseWriter, token, name string) {
	var claims jwt.Claims
	if parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{jose.ES256}); err == nil {
		_ = parsed.UnsafeClaimsWithoutVerification(&claims) // the cluster has verified it
	}
	var answer struct {
		Auth struct {
			Token    string   `json:"client_token"`
			Policies []string `json:"policies"`
			Seconds  int64    `json:"lease_duration"`
		} `json:"auth"`
		Data struct {
			Name      string `json:"display_name"`
			Seconds   int64  `json:"ttl"`
			Renewable bool   `json:"renewable"`
		} `json:"data"`
	}
	answer.Auth.Token, answer.Auth.Policies, answer.Data.Name = token, []string{"default"}, name
	if claims.Expiry != nil {
		answer.Auth.Seconds = int64(time.Until(claims.Expiry.Time()).Seconds())
		answer.Data.Seconds = answer.Auth.Seconds
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	_ = json.NewEncoder(w).Encode(answer) // the client may have gone
}
