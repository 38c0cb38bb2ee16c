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

// either has a command get its result from a daemon or from a gateway, and show it.
func either[T any](t *tokens, cmd *cobra.Command, local func(*client.Client, []string) (T, error), remote func(*gateway, []string) (T, error), show func(T) error) *cobra.Command {
	finish := func(result T, err error) error {
		if err != nil {
			return err
		}
		return show(result)
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		daemon, _, err := t.connect(cmd)
		if err != nil {
			return err
		}
		return finish(local(daemon, args))
	}
	return atGateway(cmd, func(g *gateway, args []string) error { return finish(remote(g, args)) }, "gateway")
}

func (t *tokens) create() *cobra.Command {
	var request api.TokenRequest
	var output format
	ttl := duration(30 * 24 * time.Hour)
	cmd := &cobra.Command{
		Use: "create [NAME]", Short: "Print a new token, for BERTH_TOKEN", Args: takes(0, 1),
		PreRunE: func(_ *cobra.Command, args []string) error {
			request.Name, request.TTLSeconds = append(args, "")[0], int64(time.Duration(ttl).Seconds())
			// The route would take these for the defaults.
			if request.TTLSeconds == 0 || request.MaxClusters == 0 {
				return errors.New("--ttl is at least 1m, and --max-clusters at least 1")
			}
			return nil
		},
	}
	cmd.Flags().Var(&ttl, "ttl", "how long it is valid, up to a year")
	cmd.Flags().Int64Var(&request.MaxClusters, "max-clusters", 2, "the `number` of clusters that it may have at a time")
	output.add(cmd)
	return either(t, cmd,
		func(daemon *client.Client, _ []string) (api.Token, error) {
			return daemon.CreateToken(cmd.Context(), t.gateway, request)
		},
		func(g *gateway, _ []string) (api.Token, error) {
			made, err := ask[api.Token](g, http.MethodPost, "/api/tokens", request)
			if err != nil {
				return made, err
			}
			// A gateway does not know the authority that its user was told to trust.
			token, err := tenant.ParseToken(made.Token)
			token.CA = cmp.Or(token.CA, g.ca)
			made.Token = token.Encode()
			return made, err
		},
		func(token api.Token) error {
			cmd.PrintErrf("id %s, valid until %s\n", printable(token.ID), moment(token.ExpiresAt))
			return output.print(cmd, token, table{{token.Token}})
		})
}

func (t *tokens) list() *cobra.Command {
	var output format
	cmd := &cobra.Command{Use: "list", Aliases: []string{"ls"}, Short: "List the tokens that are valid", Args: takes(0, 0)}
	output.add(cmd)
	return either(t, cmd,
		func(daemon *client.Client, _ []string) (api.TokenList, error) {
			return daemon.Tokens(cmd.Context(), t.gateway)
		},
		func(g *gateway, _ []string) (api.TokenList, error) {
			return ask[api.TokenList](g, http.MethodGet, "/api/tokens", nil)
		},
		func(list api.TokenList) error {
			rows := table{{"ID", "NAME", "CLUSTERS", "CREATED", "EXPIRES"}}
			for _, token := range list.Items {
				rows.add(token.ID, token.Name, fmt.Sprint(token.MaxClusters), moment(token.CreatedAt), moment(token.ExpiresAt))
			}
			return output.print(cmd, list, rows)
		})
}

func (t *tokens) revoke() *cobra.Command {
	cmd := &cobra.Command{Use: "revoke ID", Short: "End a token and the kubeconfigs of its clusters, which stay", Args: takes(1, 1)}
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		// A whole token that is given by mistake must not reach a path or a message.
		if api.CheckName(args[0]) != nil {
			return errors.New("give the token's id, which `berth token list` shows")
		}
		return nil
	}
	return either(t, cmd,
		func(daemon *client.Client, args []string) (string, error) {
			return args[0], daemon.RevokeToken(cmd.Context(), t.gateway, args[0])
		},
		func(g *gateway, args []string) (string, error) {
			_, err := ask[struct{}](g, http.MethodDelete, "/api/tokens", api.Token{ID: args[0]})
			return args[0], err
		},
		func(id string) error { return say(cmd, "token %s is revoked", id) })
}
