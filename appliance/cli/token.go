package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/appliance/internal/tenant"
)

// tokens are the commands about tokens for CI: a tenant's at their gateway, or the operator's through the daemon.
type tokens struct {
	*app
	gateway string
}

func (a *app) tokenCommand() *cobra.Command {
	t := &tokens{app: a}
	cmd := group("token", "Give CI a token that manages only the clusters that it creates", t.create(), t.list(), t.revoke())
	cmd.PersistentFlags().StringVar(&t.gateway, "gateway", "", "for an operator: the gateway's `name` or namespace/name, if there are several")
	return cmd
}

// A tokenBackend keeps tokens: the operator's daemon, or a tenant's gateway.
type tokenBackend interface {
	createToken(api.TokenRequest) (api.Token, error)
	listTokens() (api.TokenList, error)
	revokeToken(id string) error
}

// withBackend gives a command its body.
func (t *tokens) withBackend(cmd *cobra.Command, run func(b tokenBackend, args []string) error) *cobra.Command {
	return withBody(cmd, func(args []string) error {
		switch g, err := gatewayOf(cmd, "gateway"); {
		case err != nil:
			return err
		case g != nil:
			return run(g, args)
		}
		daemon, err := t.connect(cmd)
		if err != nil {
			return err
		}
		return run(operatorTokens{cmd, daemon, t.gateway}, args)
	})
}

func (t *tokens) create() *cobra.Command {
	var request api.TokenRequest
	ttl := duration(30 * 24 * time.Hour)
	cmd := command("create [NAME]", "Print a new token, for BERTH_TOKEN")
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		request.Name, request.TTLSeconds = append(args, "")[0], int64(time.Duration(ttl).Seconds())
		// The route would take these for the defaults.
		if request.TTLSeconds == 0 || request.MaxClusters == 0 {
			return errors.New("--ttl is at least 1m, and --max-clusters at least 1")
		}
		return nil
	}
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid, up to a year")
	cmd.Flags().Int64Var(&request.MaxClusters, "max-clusters", 2, "the `number` of clusters that it may have at a time")
	cmd.Flags().Int32Var(&request.LocalNodes, "local-nodes", 0, "the `number` of local nodes that each may have, which makes the holder root on the host; implies --direct")
	cmd.Flags().BoolVar(&request.Direct, "direct", false, "make it for the control API even if there is a gateway, so that it can also clone, load images, back up and read logs")
	output := addOutput(cmd)
	return t.withBackend(cmd, func(b tokenBackend, _ []string) error {
		token, err := b.createToken(request)
		if err != nil {
			return err
		}
		cmd.PrintErrf("id %s, valid until %s\n", printable(token.ID), moment(token.ExpiresAt))
		return output.print(cmd, token, table{{token.Token}})
	})
}

func (t *tokens) list() *cobra.Command {
	cmd := command("list", "List the tokens that are valid")
	cmd.Aliases = []string{"ls"}
	output := addOutput(cmd)
	return t.withBackend(cmd, func(b tokenBackend, _ []string) error {
		list, err := b.listTokens()
		if err != nil {
			return err
		}
		rows := table{{"ID", "NAME", "CLUSTERS", "CREATED", "EXPIRES", "LOCAL-NODES"}}
		for _, token := range list.Items {
			rows.add(token.ID, token.Name, fmt.Sprint(token.MaxClusters), moment(token.CreatedAt), moment(token.ExpiresAt), fmt.Sprint(token.LocalNodes))
		}
		return output.print(cmd, list, rows)
	})
}

func (t *tokens) revoke() *cobra.Command {
	cmd := command("revoke ID", "Revoke a token and the kubeconfigs of its clusters; the clusters stay")
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		// A whole token that is given by mistake must not reach a path or a message.
		if api.CheckName(args[0]) != nil {
			return errors.New("give the token's id, which `berth token list` shows")
		}
		return nil
	}
	return t.withBackend(cmd, func(b tokenBackend, args []string) error {
		if err := b.revokeToken(args[0]); err != nil {
			return err
		}
		return say(cmd, "token %s is revoked", args[0])
	})
}

// operatorTokens are the operator's at one of a daemon's gateways.
type operatorTokens struct {
	cmd     *cobra.Command
	daemon  *client.Client
	gateway string
}

func (o operatorTokens) createToken(request api.TokenRequest) (api.Token, error) {
	return o.daemon.CreateToken(o.cmd.Context(), o.gateway, request)
}

func (o operatorTokens) listTokens() (api.TokenList, error) {
	return o.daemon.Tokens(o.cmd.Context(), o.gateway)
}

func (o operatorTokens) revokeToken(id string) error {
	return o.daemon.RevokeToken(o.cmd.Context(), o.gateway, id)
}

func (g *gateway) createToken(request api.TokenRequest) (api.Token, error) {
	made, err := ask[api.Token](g, http.MethodPost, "/api/tokens", request)
	if err != nil {
		return made, err
	}
	// A gateway does not know the CA that its user was told to trust.
	token, err := tenant.ParseToken(made.Token)
	token.CA = cmp.Or(token.CA, g.ca)
	made.Token = token.Encode()
	return made, err
}

func (g *gateway) listTokens() (api.TokenList, error) {
	return ask[api.TokenList](g, http.MethodGet, "/api/tokens", nil)
}

func (g *gateway) revokeToken(id string) error {
	_, err := ask[struct{}](g, http.MethodDelete, "/api/tokens", api.Token{ID: id})
	return err
}
